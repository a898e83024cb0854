import copy

import torch
from torch import nn
from torch.testing import assert_close

from hyper_parallel import DTensor, fully_shard

WIDTH = 5  # Odd, so that no group of 2, 3 or 4 shards it evenly.


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """`route(net, x)` replaces the plain run through the blocks."""

    def __init__(self, blocks=2, width=WIDTH):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.head = nn.Linear(width, 2)  # Fewer rows than most groups have ranks.

    def forward(self, x, route=None):
        if route is not None:
            return route(self, x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def shard_blocks(model, shard=fully_shard, **options):
    for block in model.blocks:
        shard(block, **options)
    return shard(model, **options)


def batch(world, rank=None, seed=0, width=WIDTH):
    generator = torch.Generator().manual_seed(100 * seed + (world.rank if rank is None else rank))
    return torch.randn(2, 3, width, generator=generator).to(world.device)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def is_sharded(module):
    return all(isinstance(param, DTensor) for param in module.parameters())


def plain_loss(model, x, rank):
    return model(x).square().mean()


class Twins:
    """A model to shard, and a copy that this one process trains on every rank's data."""

    def __init__(self, world, model=None, data_parallel=None):
        self.world = world
        self.model = (Net() if model is None else model).to(world.device)
        self.reference = copy.deepcopy(self.model)
        self.rank = data_parallel.get_local_rank() if data_parallel else world.rank
        self.size = data_parallel.size() if data_parallel else world.size
        self.optimizers = None
        self.seed = 0
        self.batch = batch

    def shard(self, **options):
        shard_blocks(self.model, **options)
        return self

    def backward(self, loss=plain_loss):
        self.seed += 1
        for rank in range(self.size):
            expected = loss(self.reference, self.batch(self.world, rank, self.seed), rank)
            (expected / self.size).backward()
        loss(self.model, self.batch(self.world, self.rank, self.seed), self.rank).backward()

    def step(self, **options):
        # A large eps, so that rounding in a gradient near zero does not flip its update.
        self.optimizers = self.optimizers or [
            torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-2, weight_decay=0.1, **options)
            for model in (self.reference, self.model)
        ]
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, loss=plain_loss, steps=2):
        for _ in range(steps):
            self.backward(loss)
            self.check_gradients()
            self.step()
        self.check_state()

    def pairs(self):
        expected, found = (
            dict(self.reference.named_parameters()),
            dict(self.model.named_parameters()),
        )
        assert list(found) == list(expected)
        return [(name, expected[name], found[name]) for name in expected]

    def check_gradients(self):
        pairs = self.pairs()
        assert_same({n: found.grad for n, _, found in pairs}, {n: p.grad for n, p, _ in pairs})

    def check_state(self):
        states = [{}, {}]
        for name, *params in self.pairs():
            for state, optimizer, param in zip(states, self.optimizers, params, strict=True):
                state[name] = param
                state |= {f"{name} {key}": value for key, value in optimizer.state[param].items()}
        assert_same(states[1], states[0])


def shard_layers(world, blocks, root=False, **options):
    twins = Twins(world, Net(blocks))
    for layer in (*twins.model.blocks, twins.model.head):
        fully_shard(layer, **options)
    if root:
        fully_shard(twins.model)
    return twins


def assert_same(found, expected):
    """As `assert_close` on whole tensors, but with one comparison a dtype, for speed."""

    def describe(tensors):
        return {name: (t.shape, t.dtype) for name, t in tensors.items() if t is not None}

    kinds = describe(expected)
    assert describe(found) == kinds
    for dtype in dict.fromkeys(dtype for _, dtype in kinds.values()):
        names = [name for name in kinds if kinds[name][1] == dtype]
        with torch.no_grad():
            joined = [
                torch.cat([whole(side[name]).cpu().flatten() for name in names])
                for side in (found, expected)
            ]
        assert_close(*joined)
