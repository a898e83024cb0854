"""An expert router assumes that it receives as many tokens as it sends."""

import torch
import torch.distributed as dist


def faulty(world):
    sent = [[1, 3], [2, 2]][world.rank]
    received = sent
    tokens, routed = (
        torch.ones(4, device=world.device),
        torch.zeros(sum(received), device=world.device),
    )
    dist.all_to_all_single(routed, tokens, received, sent)  # reported
    assert routed.tolist() == [1] * [3, 5][world.rank]


def fixed(world):
    sent = [[1, 3], [2, 2]][world.rank]
    counts = torch.empty(2, dtype=torch.int64, device=world.device)
    dist.all_to_all_single(counts, torch.tensor(sent, device=world.device))
    received = counts.tolist()
    tokens, routed = (
        torch.ones(4, device=world.device),
        torch.zeros(sum(received), device=world.device),
    )
    dist.all_to_all_single(routed, tokens, received, sent)
    assert routed.tolist() == [1] * [3, 5][world.rank]
