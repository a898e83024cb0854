"""Models that nobody here wrote, and fully_shard over tensor parallelism."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from hyper_parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    Shard,
    clip_grad_norm_,
    full_state_dict,
    fully_shard,
    parallelize_module,
)
from tests.core.fully_shard.helpers import WIDTH, Net, Twins

VOCABULARY = 11


def tokens(world, rank, seed):
    generator = torch.Generator().manual_seed(100 * seed + rank)
    return torch.randint(VOCABULARY, (2, 4), generator=generator).to(world.device)


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    return model, model.model.layers


def gpt2():
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 4}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, **sizes, **no_dropout))
    return model, model.transformer.h


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("make", "reentrant"), [(llama, None), (llama, False), (gpt2, None), (gpt2, True)]
)
def test_hugging_face_models_train_unchanged(world, make, reentrant):
    model, layers = make()
    twins = Twins(world, model)
    twins.batch = tokens
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for layer in layers:
        fully_shard(layer)
    fully_shard(model)
    twins.train(lambda model, x, rank: model(x, labels=x).loss, steps=1)
    x = tokens(world, 0, 0)
    with torch.no_grad():
        expected, found = (net(x, output_hidden_states=True) for net in (twins.reference, model))
    assert_close(found.hidden_states, expected.hidden_states)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("replicated", [False, True])
def test_over_tensor_parallelism(world, replicated):
    mesh = world.mesh(replicate=1, dp=2, tp=2)
    twins = Twins(world, Net(1), data_parallel=mesh["dp"])
    for block in twins.model.blocks:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    twins.shard(mesh=mesh["replicate", "dp"] if replicated else mesh["dp"])
    twins.train()
    twins.backward()
    expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.01)
    assert_close(clip_grad_norm_(twins.model, 0.01), expected)
    twins.check_gradients()
    state = twins.reference.state_dict()
    assert_close(full_state_dict(twins.model), state, check_device=False)
    dcp.save(twins.model.state_dict(), checkpoint_id=world.tmp_path)
    loaded = {key: torch.zeros_like(value) for key, value in state.items()}
    dcp.load(loaded, checkpoint_id=world.tmp_path)
    assert_close(loaded, state)


@pytest.mark.ranks(4, sanitize=True)
def test_a_sequence_parallel_norms_partial_gradient_is_summed(world):
    mesh = world.mesh(dp=2, tp=2)
    twins = Twins(world, nn.LayerNorm(WIDTH), data_parallel=mesh["dp"])
    parallelize_module(twins.model, mesh["tp"], SequenceParallel(sequence_dim=0))
    fully_shard(twins.model, mesh=mesh["dp"])

    def loss(model, x, rank):
        if model is twins.reference:
            return model(x).sin().sum()
        output = model(x.chunk(2)[mesh.get_local_rank("tp")])
        assert output.placements == (Shard(0),)
        return output.full_tensor().sin().sum()

    twins.train(loss)


@pytest.mark.ranks(4)
def test_the_two_meshes_must_be_axes_of_one(world):
    mesh = world.mesh(dp=2, tp=2)
    model = parallelize_module(Net(0), mesh["tp"], {"head": ColwiseParallel()})
    for bad in (mesh["tp"], mesh, None):
        with pytest.raises(ValueError, match=r"'head\.weight': it is already a DTensor"):
            fully_shard(model, mesh=bad)


class SelfCheckpointing(nn.Sequential):
    """As the layers of many releases of transformers are."""

    def __call__(self, x):
        return checkpoint(super().__call__, x, use_reentrant=False)


@pytest.mark.ranks(2)
def test_a_layer_that_checkpoints_its_own_call(world):
    layers = [SelfCheckpointing(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(2)]
    twins = Twins(world, nn.Sequential(*layers))
    for module in (*layers, twins.model):
        fully_shard(module)
    twins.train()
