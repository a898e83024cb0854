"""Host time against torch's DTensor, as rank 0 of torch's fake group: no data moves."""

import itertools

import torch
import torch.distributed as dist
import torch.distributed.tensor as peer
import torch.distributed.tensor.parallel as peer_styles
from torch import nn
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.measure import Row, median_seconds
from hyper_parallel.core import dtensor, tensor_parallel

LIBRARIES = ((dtensor, tensor_parallel), (peer, peer_styles))


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate, self.up = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


def training_step(model, inputs):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def linear_layers(library, styles, mesh, width=32, batch=8):
    pairs = [(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(4)]
    model = nn.Sequential(*(nn.Sequential(*pair) for pair in pairs))
    plan = {"*.0": styles.ColwiseParallel(), "*.2": styles.RowwiseParallel()}
    styles.parallelize_module(model, mesh, plan, src_data_rank=None)
    return training_step(model, torch.randn(batch, width))


def wide_layers(library, styles, mesh):
    return linear_layers(library, styles, mesh, width=512, batch=128)


def sequence_parallel_blocks(library, styles, mesh):
    model, sequence = nn.Sequential(*(GatedBlock(32) for _ in range(3))), library.Shard(1)
    plan = {
        "*.norm": styles.SequenceParallel(),
        "*.gate": styles.ColwiseParallel(input_layouts=sequence),
        "*.up": styles.ColwiseParallel(input_layouts=sequence),
        "*.down": styles.RowwiseParallel(output_layouts=sequence),
    }
    styles.parallelize_module(model, mesh, plan, src_data_rank=None)
    return training_step(model, torch.randn(2, 4, 32))


def placed(library, mesh, shape, placements, requires_grad=False):
    whole = torch.randn(shape, requires_grad=requires_grad)
    return library.distribute_tensor(whole, mesh, placements, src_data_rank=None)


def operator_mix(x, y, weight):
    (x + y) * 2.0
    torch.relu(x)
    torch.mm(x, weight)
    x.sum(1)
    x.t()
    x.view(x.shape[0], 2, -1)
    x.softmax(-1)
    torch.cat([x, y], 1)


OPERATORS_IN_MIX = 9


def mix_inputs(library, mesh, rows, requires_grad=False):
    sharded = [library.Shard(0), library.Replicate(), library.Replicate()][: mesh.ndim]
    x, y = (placed(library, mesh, (rows, 16), sharded, requires_grad) for _ in range(2))
    return x, y, placed(library, mesh, (16, 16), [library.Replicate()] * mesh.ndim)


def cached_mix(library, styles, mesh, requires_grad=False):
    inputs = mix_inputs(library, mesh, 16, requires_grad)
    return lambda: operator_mix(*inputs)


def cached_mix_with_autograd(library, styles, mesh):
    return cached_mix(library, styles, mesh, requires_grad=True)


def unseen_mix(library, styles, mesh):
    fresh = iter([mix_inputs(library, mesh, 24 + 8 * index) for index in range(8)])
    return lambda: operator_mix(*next(fresh))


def redistributions(library, styles, mesh):
    x = placed(library, mesh, (16, 16), [library.Shard(0)])
    targets = itertools.cycle([[library.Replicate()], [library.Shard(1)]])
    return lambda: x.redistribute(mesh, next(targets)).to_local()


def parallel_loss(library, styles, mesh):
    scores, target = placed(library, mesh, (64, 4096), [library.Shard(1)], True), torch.arange(64)

    def step():
        with styles.loss_parallel():
            functional.cross_entropy(scores, target).backward()

    return step


def normalise(x):
    return functional.layer_norm(x, x.shape[-1:])


def on_rows(function, requires_grad=False):
    def make(library, styles, mesh):
        x = placed(library, mesh, (64, 32, 64), [library.Shard(0)], requires_grad)
        return lambda: function(x)

    return make


def rows():
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    line = dtensor.init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))["tp"]
    cube = dtensor.init_device_mesh("cpu", (2, 2, 2))
    for name, make, mesh, calls, operators, target in [
        ("Tensor-parallel step, 8 layers of width 32", linear_layers, line, 20, 1, 2),
        ("Sequence-parallel step, 3 gated blocks", sequence_parallel_blocks, line, 10, 1, 2),
        ("Tensor-parallel step, 8 layers of width 512", wide_layers, line, 5, 1, None),
        ("Operator on an unseen shape, 1-D mesh", unseen_mix, line, 1, OPERATORS_IN_MIX, 5),
        ("Operator on an unseen shape, 3-D mesh", unseen_mix, cube, 1, OPERATORS_IN_MIX, 50),
        ("Cached operator", cached_mix, line, 300, OPERATORS_IN_MIX, 1),
        (
            "Cached operator, under autograd",
            cached_mix_with_autograd,
            line,
            300,
            OPERATORS_IN_MIX,
            1,
        ),
        ("Redistribution", redistributions, line, 200, 1, None),
        ("loss_parallel, forward and backward", parallel_loss, line, 20, 1, None),
        ("Variance over the sharded dim", on_rows(lambda x: x.var(0)), line, 10, 1, None),
        ("Slice", on_rows(lambda x: x[:, 1:3]), line, 300, 1, None),
        ("layer_norm, under autograd", on_rows(normalise, True), line, 100, 1, None),
        ("Dropout, 4 shards", on_rows(functional.dropout), line, 20, 1, None),
    ]:
        ours, theirs = median_seconds(*(make(*library, mesh) for library in LIBRARIES), calls=calls)
        scale = 1e6 / operators
        yield Row(name, ours * scale, theirs * scale, "µs", "torch DTensor", target)
    dist.destroy_process_group()
