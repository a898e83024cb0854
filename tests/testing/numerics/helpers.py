import copy

import pytest
import torch
from torch import nn

from hyper_parallel.testing import Divergence


class Block(nn.Module):
    """Attention with a key bias, whose true gradient is zero, then a ReLU MLP."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        nn.init.zeros_(self.k.bias)

    def forward(self, x):
        h = self.norm(x)
        x = x + nn.functional.scaled_dot_product_attention(self.q(h), self.k(h), self.v(h))
        return x + self.down(self.up(x).relu())


def transformer(device="cpu", dtype=torch.float32):
    reference = nn.Sequential(Block(16), Block(16)).to(device, dtype)
    return reference, copy.deepcopy(reference)


def mlp(device="cpu", widths=(5, 7, 6, 3)):
    layers = [nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:3]), nn.Linear(*widths[2:])]
    reference = nn.Sequential(*layers).to(device)
    return reference, copy.deepcopy(reference)


def backward(model, batch, microbatches=1):
    for part in batch.chunk(microbatches):
        (model(part).float().square().mean() / microbatches).backward()


def own_rows(world, batch):
    return batch.chunk(world.size)[world.rank]


def diverges(pattern):
    return pytest.raises(Divergence, match=f"(?s)^divergence: {pattern}")


def split_by_dims(model):
    return ([p for p in model.parameters() if (p.dim() == 2) == side] for side in (True, False))


def optimizers_for(model, name, speed=1):
    if name == "muon":
        matrices, rest = split_by_dims(model)
        return [torch.optim.Muon(matrices, 0.02 * speed), torch.optim.AdamW(rest, 1e-3 * speed)]
    kind, rate, options = {
        "sgd": (torch.optim.SGD, 0.05, {"momentum": 0.9}),
        "adam": (torch.optim.AdamW, torch.tensor(1e-3), {}),
        "rmsprop": (torch.optim.RMSprop, 1e-3, {"momentum": 0.5}),
        "rprop": (torch.optim.Rprop, 1e-3, {}),
        "adadelta": (torch.optim.Adadelta, 1.0, {}),
    }[name]
    return [kind(model.parameters(), rate * speed, **options)]


def train(model, optimizers, batches, microbatches=1):
    for batch in batches:
        model.zero_grad()
        backward(model, batch, microbatches)
        for optimizer in optimizers:
            optimizer.step()
