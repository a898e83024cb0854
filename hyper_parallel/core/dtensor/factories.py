"""`torch.zeros` and its kin, with a mesh and placements."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from .dtensor import DTensor, Placements, wrap
from .layout import Layout
from .placements import without_partial
from .route import move


def _create(
    factory: Callable[..., torch.Tensor],
    size: Sequence[Any],
    *,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
    **options: Any,
) -> DTensor:
    shape = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    if any(length < 0 for length in shape):
        raise ValueError(f"{factory.__name__}: negative size in {list(shape)}")
    layout = Layout.of(device_mesh, placements, shape, caller=factory.__name__)
    options.setdefault("device", layout.mesh.device_type)
    if factory in (torch.rand, torch.randn):
        # Drawing the whole tensor makes the values independent of the sharding.
        local = layout.cut(factory(layout.shape, **options))
        local = local.clone(memory_format=torch.contiguous_format) if layout.cuts else local
    else:
        local = factory(layout.local_shape, **options)
    result = wrap(move(local, layout.placed(without_partial(layout.placements)), layout), layout)
    result.requires_grad = requires_grad
    return result


def zeros(*size: Any, **options: Any) -> DTensor:
    """As `torch.zeros`, with `device_mesh=` and `placements=`."""
    return _create(torch.zeros, size, **options)


def ones(*size: Any, **options: Any) -> DTensor:
    """As `torch.ones`, with `device_mesh=` and `placements=`."""
    return _create(torch.ones, size, **options)


def empty(*size: Any, **options: Any) -> DTensor:
    """As `torch.empty`, with `device_mesh=` and `placements=`."""
    return _create(torch.empty, size, **options)


def full(size: Sequence[int], fill_value: complex, **options: Any) -> DTensor:
    """As `torch.full`, with `device_mesh=` and `placements=`."""
    return _create(torch.full, (size,), fill_value=fill_value, **options)


def rand(*size: Any, **options: Any) -> DTensor:
    """The values of `torch.rand` under the same seed, with `device_mesh=` and `placements=`."""
    return _create(torch.rand, size, **options)


def randn(*size: Any, **options: Any) -> DTensor:
    """The values of `torch.randn` under the same seed, with `device_mesh=` and `placements=`."""
    return _create(torch.randn, size, **options)
