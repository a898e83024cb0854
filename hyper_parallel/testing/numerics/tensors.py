"""Read plain tensors and any library's DTensor alike."""

import hashlib
import math
from typing import Any

import torch

from hyper_parallel.testing.numerics.divergence import own_rank


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor") and hasattr(tensor, "placements")


def is_held(tensor: Any) -> bool:
    """Whether this rank has data for `tensor`."""
    outside_mesh = is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is None
    return not (tensor.is_meta or outside_mesh)


def mesh_ranks(tensor: Any) -> list[int]:
    return tensor.device_mesh.mesh.flatten().tolist()


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, dense CPU tensor."""
    if hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    return tensor.detach().cpu().to_dense()


def gathered(tensor: Any) -> torch.Tensor:
    """The whole of `tensor`, on the host. For a DTensor, its whole mesh must call this."""
    if is_dtensor(tensor):
        tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return on_host(tensor)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Real float64, so that the check adds no rounding of its own."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.double()


def read(tensor: Any) -> torch.Tensor:
    return widened(gathered(tensor))


def own_elements(tensor: Any) -> torch.Tensor | None:
    """A mask of the elements of the gathered `tensor` that came from this rank's shard.

    None if no element is this rank's alone. The DTensor's whole mesh must call this.
    """
    if not is_dtensor(tensor) or any(placement.is_partial() for placement in tensor.placements):
        return None
    owners = tensor.detach().to(torch.float32, copy=True)
    owners.to_local().fill_(own_rank())
    return gathered(owners) == own_rank()


def digest(tensor: torch.Tensor) -> bytes:
    """Equal for host tensors of equal shape, dtype and values."""
    values = tensor + 0 if tensor.is_floating_point() and tensor.itemsize > 1 else tensor  # -0.0
    flat = torch.empty(values.numel(), dtype=values.dtype).copy_(values.reshape(-1))
    summary = hashlib.sha256(f"{tensor.shape} {tensor.dtype}".encode())
    summary.update(flat.view(torch.uint8).numpy().data)
    return summary.digest()


def finite(tensor: torch.Tensor) -> torch.Tensor:
    """With zeros for NaN and infinity."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def norm(tensor: torch.Tensor) -> float:
    """The 2-norm of the finite elements."""
    tensor = widened(tensor.to_dense())
    size = float(torch.linalg.vector_norm(tensor))
    return size if math.isfinite(size) else float(torch.linalg.vector_norm(finite(tensor)))


def difference(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Equal infinities agree. A NaN agrees with nothing."""
    return torch.where(actual == expected, 0.0, actual - expected)


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference: infinite, never NaN, where none can be taken."""
    if actual.shape != expected.shape:
        return math.inf
    size = float(torch.dist(actual, expected))
    if math.isnan(size):
        size = float(torch.linalg.vector_norm(difference(actual, expected)))
    return math.inf if math.isnan(size) else size
