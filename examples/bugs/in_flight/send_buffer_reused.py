"""One buffer is refilled for the next message while the last one is still being sent."""

import torch
import torch.distributed as dist


def faulty(world):
    buffer = torch.zeros(4, device=world.device)
    if world.rank == 0:
        works = []
        for step in range(2):
            buffer.fill_(step)
            works.append(dist.isend(buffer, 1))  # reported
        for work in works:
            work.wait()
    else:
        for step in range(2):
            dist.recv(buffer, 0)
            assert buffer[0] == step


def fixed(world):
    buffer = torch.zeros(4, device=world.device)
    if world.rank == 0:
        for step in range(2):
            buffer.fill_(step)
            dist.isend(buffer, 1).wait()
    else:
        for step in range(2):
            dist.recv(buffer, 0)
            assert buffer[0] == step
