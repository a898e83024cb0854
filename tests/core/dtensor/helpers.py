import math

import torch

from hyper_parallel.core.dtensor import DTensor, Partial, distribute_tensor


def values(world, *shape):
    """Distinct values of both signs, the same on every rank."""
    count = math.prod(shape)
    generator = torch.Generator().manual_seed(count + len(shape))
    shuffled = torch.randperm(count, generator=generator) - count // 2 + 0.25
    return (shuffled / max(count // 4, 1)).view(shape).to(world.device)


def place(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def terms(world, mesh, *shape):
    """A Partial whose terms differ in size and sign, and its sum."""
    stack = values(world, world.size, *shape)
    return DTensor.from_local(stack[world.rank].clone(), mesh, [Partial()]), stack.sum(0)


def assert_whole(actual, expected, **tolerances):
    assert actual.shape == expected.shape
    assert actual.to_local().shape == actual._layout.local_shape
    torch.testing.assert_close(actual.full_tensor(), expected, equal_nan=True, **tolerances)


def assert_like_plain(function, mesh, *inputs, **tolerances):
    """Each input is `(whole, *placements)`. Compares the result and all gradients."""
    plain = [whole.clone().requires_grad_(whole.is_floating_point()) for whole, *_ in inputs]
    placed = [place(leaf, mesh, *rest) for leaf, (_, *rest) in zip(plain, inputs, strict=True)]
    expected, actual = function(*plain), function(*placed)
    assert_whole(actual, expected)
    weights = torch.linspace(-1, 2, expected.numel(), device=expected.device).view(expected.shape)
    expected.backward(weights)
    actual.full_tensor().backward(weights)
    for ours, theirs in zip(placed, plain, strict=True):
        if theirs.requires_grad:
            assert_whole(ours.grad, theirs.grad, **tolerances)
    return actual
