"""A tiny Llama: RMSNorm, rotary grouped-query attention and SwiGLU. It knows nothing of ranks."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH, HEAD_WIDTH, HEADS, KEY_HEADS, HIDDEN = 50, 32, 4, 8, 4, 44


def rotate(x):
    pairs = HEAD_WIDTH // 2
    speeds = 10_000 ** -(torch.arange(pairs, device=x.device) / pairs)
    angles = torch.outer(torch.arange(x.size(2), device=x.device), speeds)
    cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq = nn.Linear(WIDTH, HEADS * HEAD_WIDTH, bias=False)
        self.wk = nn.Linear(WIDTH, KEY_HEADS * HEAD_WIDTH, bias=False)
        self.wv = nn.Linear(WIDTH, KEY_HEADS * HEAD_WIDTH, bias=False)
        self.wo = nn.Linear(HEADS * HEAD_WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = (
            w(x).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
        )
        y = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        return self.wo(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.mlp_norm, self.mlp = nn.RMSNorm(WIDTH), FeedForward()

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def layers(self):
        return [self.embedding, *self.blocks, self.norm, self.head]

    def forward(self, x):
        for layer in self.layers():
            x = layer(x)
        return x


def next_token_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())
