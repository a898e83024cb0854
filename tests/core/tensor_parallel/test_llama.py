import copy

import pytest
import torch
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from hyper_parallel.core.dtensor import Replicate, Shard
from hyper_parallel.core.tensor_parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from hyper_parallel.testing import CommMode, assert_parity

LAYERS = 2
CONFIG = LlamaConfig(
    vocab_size=37,
    hidden_size=16,
    intermediate_size=21,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    use_cache=False,
)


def tensor_plan():
    return {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
        "model.layers.*.*.[od]*_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(use_local_output=False),
    }


def sequence_plan():
    # The model reads the sequence length from the embeddings, so they are cut after that.
    rows, whole = Shard(1), Replicate()
    return tensor_plan() | {
        "model.layers.0": PrepareModuleInput(
            input_layouts=whole, desired_input_layouts=rows, use_local_output=True
        ),
        "model.layers.*.*_layernorm": SequenceParallel(),
        "model.layers.*.*.[od]*_proj": RowwiseParallel(output_layouts=rows),
        "model.norm": SequenceParallel(),
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("plan", "length"), [(tensor_plan, 7), (sequence_plan, 6), (sequence_plan, 7)]
)
def test_llama_trains_as_in_one_process(world, plan, length):
    reference = LlamaForCausalLM(CONFIG).to(world.device)
    model = parallelize_module(copy.deepcopy(reference), world.mesh(tp=2), plan())
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (reference, model)]
    for _ in range(2):
        tokens, losses = torch.randint(37, (2, length + 1), device=world.device), []
        for each, optimizer in zip((reference, model), optimizers, strict=True):
            optimizer.zero_grad()
            with loss_parallel(), CommMode() as comm:
                logits = each(tokens[:, :-1]).logits
                loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
                loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[1] == pytest.approx(losses[0], rel=1e-5)
        assert_parity(reference, model, optimizers=optimizers)
    # Per layer, attention and the MLP each way; then the embedding, the head and the loss's two.
    if plan is tensor_plan:
        comm.assert_counts(all_reduce=4 * LAYERS + 4)
    elif length == 6:
        comm.assert_counts(all_gather=4 * LAYERS + 2, reduce_scatter=4 * LAYERS + 1, all_reduce=3)
