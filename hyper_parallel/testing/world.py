"""What a rank knows about itself and its peers."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

from hyper_parallel.testing.options import Options, RunningTest

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    from hyper_parallel.testing.sanitize.memory import MemoryMeter


class World:
    """One rank's view. It lasts as long as the process, so fixtures of any scope may hold it."""

    active: World | None = None

    def __init__(self, rank: int, size: int, device: torch.device, options: Options) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.backend = options.backend
        self.options = options
        self.test: RunningTest | None = None
        self._directory = Path()

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, backend={self.backend!r})"

    def begin(self, options: Options, directory: Path) -> None:
        self.options, self._directory, self.test = options, directory, None

    @property
    def tmp_path(self) -> Path:
        """One directory that all ranks of this test share."""
        self._directory.mkdir(parents=True, exist_ok=True)
        return self._directory

    def mesh(self, **axes: int) -> DeviceMesh:
        """A `DeviceMesh` over all ranks, as in `mesh(dp=2, tp=-1)`."""
        from torch.distributed.device_mesh import init_device_mesh

        shape = _mesh_shape(axes, self.size)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=tuple(axes))

    def memory(self) -> MemoryMeter:
        """A context manager whose `peak_bytes` is the most device memory above that at entry."""
        from hyper_parallel.testing.sanitize.memory import MemoryMeter

        return MemoryMeter(self.device)


def _mesh_shape(axes: dict[str, int], size: int) -> tuple[int, ...]:
    call = f"mesh({', '.join(f'{name}={length!r}' for name, length in axes.items())})"
    lengths = list(axes.values())
    if not lengths:
        raise ValueError(f"{call} needs at least one axis, as in mesh(dp={size})")
    if any(type(length) is not int or (length < 1 and length != -1) for length in lengths):
        raise ValueError(f"{call}: each size must be a positive integer, or -1")
    if lengths.count(-1) > 1:
        raise ValueError(f"{call}: only one size may be -1")
    known = abs(math.prod(lengths))
    if -1 in lengths and size % known:
        raise ValueError(f"{call}: {known} does not divide the world's {size} ranks")
    if -1 not in lengths and known != size:
        raise ValueError(f"{call} needs {known} ranks, but the world has {size}")
    return tuple(size // known if length == -1 else length for length in lengths)


def current_world() -> World:
    """This rank's world."""
    if World.active is None:
        raise RuntimeError(
            "there is no world outside a rank: mark the test with @pytest.mark.ranks(N), "
            "or use run_ranks"
        )
    return World.active
