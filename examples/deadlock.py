"""A torchrun script with a bug that hangs a real cluster: only rank 0 averages the loss.

hyper-parallel run -n 4 examples/deadlock.py
"""

import torch
import torch.distributed as dist


def next_batch(rank, size):
    """Rank 0 reads the data, and deals it out."""
    batch = torch.empty(32, 64)
    dist.scatter(batch, list(torch.randn(size, 32, 64)) if rank == 0 else None, src=0)
    return batch


def average_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)


def log_loss(loss):
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    print(f"loss {loss.item():.3f}")


def train():
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(next_batch(rank, size)).square().mean()
        loss.backward()
        average_gradients(model)
        optimizer.step()
    if rank == 0:
        log_loss(loss.detach())  # The bug: every rank must call this.


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
