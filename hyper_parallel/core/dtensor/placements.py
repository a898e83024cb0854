"""How a tensor lies along one mesh axis. Placements are interned: equal ones are identical."""

from collections.abc import Iterable
from typing import Any

_interned: dict[tuple[Any, ...], Any] = {}


class Placement:
    _fields: dict[str, Any]

    @classmethod
    def _intern(cls, **fields: Any) -> Any:
        key = (cls, *fields.values())
        if key not in _interned:
            placement = object.__new__(cls)
            placement.__dict__.update(fields, _fields=fields)
            _interned.setdefault(key, placement)
        return _interned[key]

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{self} is immutable; make a new placement")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._fields.values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._fields.values()))})"


class Replicate(Placement):
    """Every rank of the axis holds the same values."""

    def __new__(cls) -> "Replicate":
        return cls._intern()


class Shard(Placement):
    """The ranks hold the `torch.chunk` pieces of `dim`; trailing ranks may hold nothing.

    Axes that shard the same dim cut it in mesh order, each within the piece of the one before.
    """

    dim: int

    def __new__(cls, dim: int) -> "Shard":
        if not isinstance(dim, int) or isinstance(dim, bool):
            raise TypeError(f"{cls.__name__} takes an int dim, not {dim!r}")
        return cls._intern(dim=dim)


class InnerShard(Shard):
    """A `Shard` that cuts after the plain shards of its dim, whatever the order of the axes.

    `fully_shard` over tensor parallelism is `(InnerShard(0), Shard(0))` on a (dp, tp) mesh:
    gathering over dp alone then gives the tensor-parallel shard.
    """


class Partial(Placement):
    """The tensor is the reduction, not yet done, of the ranks' equally shaped terms."""

    reduce_op: str

    def __new__(cls, reduce_op: str = "sum") -> "Partial":
        reduce_op = {"mean": "avg", "prod": "product"}.get(reduce_op, reduce_op)
        if reduce_op not in ("sum", "avg", "max", "min", "product"):
            raise ValueError(f"Partial takes sum, avg, max, min or product, not {reduce_op!r}")
        return cls._intern(reduce_op=reduce_op)


class NormPartial(Partial):
    """The terms are the shards' own p-norms: their powers add up."""

    reduce_op = "norm"
    power: float

    def __new__(cls, power: float) -> "NormPartial":
        return cls._intern(power=float(power))


REPLICATE = Replicate()
SUM, AVG, MAX, MIN, PRODUCT = map(Partial, ("sum", "avg", "max", "min", "product"))


def without_partial(placements: Iterable[Placement]) -> tuple[Placement, ...]:
    return tuple(REPLICATE if isinstance(p, Partial) else p for p in placements)


def check_placements(
    caller: str, placements: Iterable[Placement] | None, axes: int, ndim: int
) -> tuple[Placement, ...]:
    """A user's placements with dims made non-negative. `None` is replicated everywhere."""
    if placements is None:
        return (REPLICATE,) * axes
    if isinstance(placements, Placement):
        raise TypeError(f"{caller}: placements is a sequence; pass [{placements}]")
    checked = []
    for placement in placements:
        if not isinstance(placement, Placement):
            raise TypeError(
                f"{caller}: {placement!r} is not one of this package's placements; "
                "use Shard, Replicate or Partial from hyper_parallel"
            )
        if isinstance(placement, Shard):
            if not -ndim <= placement.dim < ndim:
                raise ValueError(
                    f"{caller}: {placement} is out of range for a tensor with {ndim} dims; "
                    "shard a dim that it has, or use Replicate()"
                )
            placement = type(placement)(placement.dim % ndim)
        checked.append(placement)
    if len(checked) != axes:
        raise ValueError(
            f"{caller}: got {len(checked)} placements {checked} for a mesh with {axes} axes; "
            "give one placement per mesh axis"
        )
    kinds = {SUM if p is AVG else p for p in checked if isinstance(p, Partial)}
    if len(kinds) > 1:
        raise ValueError(
            f"{caller}: the reductions in {checked} do not commute; use one kind of Partial"
        )
    return tuple(checked)
