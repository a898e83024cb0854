"""The `ranks` marker: read it, check it, and make one test for each size."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import pytest

from hyper_parallel.testing.findings import KINDS
from hyper_parallel.testing.options import DEVICE_OF_BACKEND, Options, check_choice, check_size
from hyper_parallel.testing.plugin import _pytest

HELP = (
    "ranks(*sizes, isolate=False, sanitize=False, timeout=None, expect=None, backends=None): "
    "run the test on this many processes, with the default process group up"
)
_ARGUMENTS = ("isolate", "sanitize", "timeout", "expect", "backends")
_FOUND_ONLY_BY_FAKE = ("deadlock", "mismatch", "in-flight", "unportable")
_SIZE = pytest.StashKey[Any]()


class Plan(NamedTuple):
    """How one test runs. `skip` is the reason, if it does not."""

    size: int
    options: Options
    expect: str | None
    skip: str | None


def marker_of(item: pytest.Item) -> pytest.Mark | None:
    """The closest marker. One on a `pytest.param` is closer than one on the function."""
    callspec = getattr(item, "callspec", None)
    own = [mark for mark in callspec.marks if mark.name == "ranks"] if callspec else []
    return own[-1] if own else item.get_closest_marker("ranks")


def expand_sizes(nodes: Iterable[Any]) -> list[Any]:
    expanded = []
    for node in nodes:
        fresh = isinstance(node, pytest.Function) and _SIZE not in node.stash
        mark = marker_of(node) if fresh else None
        if mark is None or len(mark.args) < 2:
            expanded.append(node)
            continue
        for label, size in {f"ranks{size}": size for size in mark.args}.items():
            expanded.append(_pytest.variant(node, label))
            expanded[-1].stash[_SIZE] = size
    return expanded


def plan(item: pytest.Item, session: Options) -> Plan:
    """Raises ValueError for a bad marker."""
    mark = marker_of(item)
    assert mark is not None
    if not mark.args:
        raise ValueError("ranks needs at least one size, as in @pytest.mark.ranks(4)")
    size = item.stash.get(_SIZE, mark.args[0])
    check_size(size)
    for name in mark.kwargs:
        check_choice("an argument of ranks", name, _ARGUMENTS)
    given = {name: value for name, value in mark.kwargs.items() if value is not None}
    expect, backends = given.pop("expect", None), given.pop("backends", tuple(DEVICE_OF_BACKEND))
    # False is the default, so it does not undo a command-line option.
    given = {k: v for k, v in given.items() if v is not False or k == "timeout"}
    options = dataclasses.replace(session, **given) if given else session
    if expect is not None:
        check_choice("expect", expect, KINDS)
    backends = (
        list(backends) if isinstance(backends, list | tuple | set | frozenset) else [backends]
    )
    for backend in backends or [None]:
        check_choice("each of backends", backend, tuple(DEVICE_OF_BACKEND))
    skip = None
    if options.backend not in backends:
        skip = f"runs only on {', '.join(backends)}, and the backend is {options.backend}"
    elif expect in _FOUND_ONLY_BY_FAKE and options.backend != "fake":
        skip = f"only the fake backend finds {expect}, and the backend is {options.backend}"
    elif expect == "race" and (options.backend, options.device_type) != ("fake", "cpu"):
        skip = "only the fake backend on the CPU finds a race"
    return Plan(size, options, expect, skip)
