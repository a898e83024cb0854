"""What each target backend can do. Code that needs more is `unportable`."""

from dataclasses import dataclass

_BITWISE = frozenset({"BAND", "BOR", "BXOR"})
_WIDE_UNSIGNED = frozenset({"uint16", "uint32", "uint64"})


@dataclass(frozen=True)
class Rules:
    name: str
    # Calls run in order on streams: one for each group, and one for each pair's unbatched p2p.
    streams: bool
    tags: bool
    any_source: bool
    sparse: bool
    monitored_barrier: bool
    # The loosest layout taken: "contiguous", "channels_last", "dense" or "strided".
    collective_layout: str
    p2p_layout: str
    lacks_reductions: frozenset[str]
    lacks_dtypes: frozenset[str]
    cannot_reduce: frozenset[str]


RULES = {
    rules.name: rules
    for rules in (
        Rules(
            "nccl",
            streams=True,
            tags=False,
            any_source=False,
            sparse=False,
            monitored_barrier=False,
            collective_layout="channels_last",
            p2p_layout="dense",
            lacks_reductions=_BITWISE,
            lacks_dtypes=_WIDE_UNSIGNED | {"int16"},
            cannot_reduce=frozenset(),
        ),
        Rules(
            "hccl",
            streams=True,
            tags=False,
            any_source=False,
            sparse=False,
            monitored_barrier=False,
            collective_layout="contiguous",
            p2p_layout="contiguous",
            lacks_reductions=_BITWISE,
            lacks_dtypes=frozenset({"complex32", "complex64", "complex128"}),
            cannot_reduce=_WIDE_UNSIGNED | {"float64"},
        ),
        Rules(
            "gloo",
            streams=False,
            tags=True,
            any_source=True,
            sparse=True,
            monitored_barrier=True,
            collective_layout="strided",
            p2p_layout="strided",
            lacks_reductions=frozenset({"PREMUL_SUM"}),
            lacks_dtypes=frozenset(),
            cannot_reduce=_WIDE_UNSIGNED,
        ),
    )
}
