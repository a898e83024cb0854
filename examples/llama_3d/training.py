"""Train the Llama with pipeline, data and tensor parallelism together, and in one process."""

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from examples.llama_3d.model import VOCABULARY, Block, next_token_loss
from hyper_parallel import (
    ChainedOptimizer,
    ColwiseParallel,
    Muon,
    PipelineStage,
    PrepareModuleInput,
    Replicate,
    RowwiseParallel,
    SequenceParallel,
    Shard,
    SwapOptimizerConfig,
    clip_grad_norm_,
    fully_shard,
    parallelize_module,
    split_layers,
    swap_optimizer,
)

MAX_NORM = 0.25
SEQUENCE, WHOLE = Shard(1), Replicate()
# Flat keys, such as "param_groups.head.weight.lr", do not collide between pipeline ranks.
BY_NAME = StateDictOptions(flatten_optimizer_state_dict=True)


def tensor_parallel_plan(layer):
    """Between layers, and so between stages, activations are DTensors split by position."""
    scatter = {"output_layouts": SEQUENCE, "use_local_output": False}
    gather = {"input_layouts": SEQUENCE, "desired_input_layouts": WHOLE}
    return {
        nn.Embedding: RowwiseParallel(input_layouts=WHOLE, **scatter),
        Block: {
            "*_norm": SequenceParallel(),
            "attention": PrepareModuleInput(**gather),
            "attention.w[qkv]": ColwiseParallel(),
            "attention.wo": RowwiseParallel(**scatter),
            "mlp": PrepareModuleInput(**gather),
            "mlp.gate": ColwiseParallel(),
            "mlp.up": ColwiseParallel(),
            "mlp.down": RowwiseParallel(**scatter),
        },
        nn.RMSNorm: SequenceParallel(),
        nn.Linear: ColwiseParallel(input_layouts=SEQUENCE, output_layouts=WHOLE),
    }[type(layer)]


def make_optimizers(model, muon):
    """Muon for the blocks' matrices and AdamW for the rest."""
    matrices, rest = [], []
    for name, weight in model.named_parameters():
        (matrices if name.startswith("blocks.") and weight.ndim == 2 else rest).append(weight)
    kinds = [(muon, matrices), (torch.optim.AdamW, rest)]
    return [kind(weights, lr=1e-3) for kind, weights in kinds if weights]


class ParallelTrainer:
    """`mesh` has the axes pp, dp and tp; for HSDP, `replicate` too, just before dp."""

    def __init__(self, model, mesh, schedule_class, stages_per_rank, microbatches):
        self.pp_group, self.dp_mesh = mesh.get_group("pp"), mesh[mesh.mesh_dim_names[1:-1]]
        count = mesh["pp"].size() * stages_per_rank
        parts = split_layers(model.layers(), count, model=model)
        stages = []
        for index in schedule_class.stage_indices(mesh.get_local_rank("pp"), len(mesh.mesh), count):
            for layer in parts[index]:
                parallelize_module(layer, mesh["tp"], tensor_parallel_plan(layer))
                fully_shard(layer, mesh=self.dp_mesh)
            stages.append(PipelineStage(parts[index], index, count, group=self.pp_group))
        self.schedule = schedule_class(stages, microbatches, next_token_loss)
        self.model = self.schedule.module
        swap = SwapOptimizerConfig(swap_times=2, min_numel=0)
        self.optimizer = ChainedOptimizer(
            swap_optimizer(optimizer, swap) for optimizer in make_optimizers(self.model, Muon)
        )

    def step(self, tokens):
        """Train on this replica's share of `tokens`, and return the gradient's norm."""
        shares = tokens.unflatten(0, (*self.dp_mesh.shape, -1))
        own = shares[tuple(self.dp_mesh.get_coordinate())]
        self.optimizer.zero_grad()
        self.schedule.step(own[:, :-1], target=own[:, 1:], return_outputs=False)
        norm = clip_grad_norm_(self.model, MAX_NORM, pp_group=self.pp_group)
        self.optimizer.step()
        return norm

    def save(self, path):
        dcp.save(self._state(), checkpoint_id=path)

    def load(self, path):
        state = self._state()
        dcp.load(state, checkpoint_id=path)
        set_state_dict(self.model, self.optimizer, **state, options=BY_NAME)

    def _state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=BY_NAME)
        return {"model_state_dict": model, "optim_state_dict": optimizer}


class PlainTrainer:
    """The same training in one process, with torch's own optimizers and clipping."""

    def __init__(self, model):
        self.model = model
        self.optimizer = ChainedOptimizer(make_optimizers(model, torch.optim.Muon))

    def step(self, tokens):
        self.optimizer.zero_grad()
        next_token_loss(self.model(tokens[:, :-1]), tokens[:, 1:]).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()
        return norm


def random_tokens(rows, device):
    return torch.randint(VOCABULARY, (rows, 8), device=device)
