import copy

import torch
from torch import nn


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
