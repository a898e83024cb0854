"""Runs samples of torch's OpInfo database on DTensors, sharded on the first and the last dim."""

import contextlib
import itertools
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

# Their values are whatever was in memory.
UNINITIALISED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}
OPS = [op for op in op_db if op.supports_dtype(torch.float32, "cpu")]


def samples(ops, per_op, requires_grad=False):
    """`(name, function, arguments, dim)`: the first, the last and some samples between."""
    for op in ops:
        if requires_grad and not op.supports_autograd:
            continue
        torch.default_generator.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = list(
                op.sample_inputs("cpu", torch.float32, requires_grad=requires_grad, set_seed=False)
            )
        found = [
            (index, arguments)
            for index, sample in enumerate(found)
            for arguments in [([sample.input, *sample.args], sample.kwargs)]
            if (tensors := tensors_of(arguments))
            and all(tensor.layout is torch.strided for tensor in tensors)
            and any(tensor.ndim for tensor in tensors)
        ]
        spread = {round(i * (len(found) - 1) / max(per_op - 1, 1)) for i in range(per_op)}
        for (index, arguments), dim in itertools.product(
            [found[i] for i in sorted(spread)] if found else [], (0, -1)
        ):
            yield f"{op.full_name}[{index}] on dim {dim}", op, arguments, dim


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _copy(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def distributed(arguments, dim, mesh, library):
    def place(tensor):
        placement = library.Shard(dim) if tensor.ndim else library.Replicate()
        return library.distribute_tensor(
            _copy(tensor), mesh, [placement] * mesh.ndim, src_data_rank=None
        )

    return tree_map_only(torch.Tensor, place, arguments)


def call(op, arguments):
    torch.default_generator.manual_seed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return op(*arguments[0], **arguments[1])


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _outcome(op, arguments, watch):
    """Results, then inputs, which may have been written, then gradients."""
    with watch:
        result = call(op, arguments)
    values = [_whole(v) if isinstance(v, torch.Tensor) else v for v in tree_leaves(result)]
    inputs = tensors_of(arguments)
    outputs = [
        torch.view_as_real(v.resolve_conj()) if v.is_complex() else v
        for v in tensors_of(values)
        if v.requires_grad
    ]
    leaves, gradients = [tensor for tensor in inputs if tensor.requires_grad], []
    if outputs:
        weights = [torch.linspace(-1, 2, v.numel(), dtype=v.dtype).view(v.shape) for v in outputs]
        found = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
        gradients = [gradient if gradient is None else _whole(gradient) for gradient in found]
    if op.name in UNINITIALISED:
        return [value.shape for value in values]
    return [*values, *map(_whole, inputs), *gradients]


def judge(op, arguments, dim, mesh, library, watch=None):
    """`right`, `raised` or `wrong`, and why; `None` if plain torch refuses the sample."""
    try:
        plain = tree_map_only(torch.Tensor, _copy, arguments)
        expected = _outcome(op, plain, contextlib.nullcontext())
    except Exception:
        return None, ""
    try:
        placed = distributed(arguments, dim, mesh, library)
        actual = _outcome(op, placed, watch or contextlib.nullcontext())
    except Exception as error:
        return "raised", f"{type(error).__name__}: {error}"
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return "wrong", str(error)
    return "right", ""
