"""Findings about processes: ranks that died or ran out of time, with their stacks."""

import re
import signal
from collections.abc import Mapping, Sequence

from hyper_parallel.testing.findings import Evidence, Finding, name_ranks, spans
from hyper_parallel.testing.ranks.launch import Seat
from hyper_parallel.testing.report import TracedCall
from hyper_parallel.testing.source import Site, is_user_file

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ENTRY_POINTS = ("_pytest/runner.py", "testing/ranks/runtime.py")
LAST_CALLS = 3


def _stacks(seat: Seat) -> list[list[Site]]:
    """Each thread's frames from faulthandler's dump, innermost first, the busy thread first."""
    path = seat.file("stacks")
    text = path.read_text(errors="replace") if path.exists() else ""
    threads = sorted(text.split("\n\n"), key=lambda thread: "Current thread" not in thread)
    stacks = [
        [Site(file, int(line), function) for file, line, function in _FRAME.findall(thread)]
        for thread in threads
    ]
    return [_users_part(stack) for stack in stacks if stack]


def _users_part(stack: list[Site]) -> list[Site]:
    """Drop the outer frames, which are the harness's and pytest's and those of its parent."""
    outer = (i for i, site in enumerate(stack) if site.file.endswith(_ENTRY_POINTS))
    stack = stack[: next(outer, None)]
    own = [index for index, site in enumerate(stack) if is_user_file(site.file)]
    return stack[: own[-1] + 1] if own else []


def _describe(
    seats: Sequence[Seat], actions: Mapping[int, str]
) -> tuple[list[Evidence], list[str]]:
    evidence = []
    ranks_of_stack: dict[str, list[int]] = {}
    for rank, action in sorted(actions.items()):
        stacks = [stack for stack in _stacks(seats[rank]) if stack]
        for stack in stacks:
            lines = "\n".join(f"  {site.file}:{site.line} in {site.function}" for site in stack)
            ranks_of_stack.setdefault(lines, []).append(rank)
        own = (site for stack in stacks for site in stack if is_user_file(site.file))
        evidence.append(Evidence(rank, action, next(own, None)))
    notes = [
        f"Stack of {name_ranks(ranks)}, innermost first:\n{lines}"
        for lines, ranks in ranks_of_stack.items()
    ]
    return evidence, notes


def _last_calls(calls: Sequence[Mapping[int, TracedCall]]) -> list[Evidence]:
    return [
        Evidence(rank, f"call {index + 1}: {call.kind} on [{spans(call.ranks)}]", call.site)
        for rank, own in enumerate(calls)
        for index, call in list(own.items())[-LAST_CALLS:]
    ]


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code})"


def died(seats: Sequence[Seat], codes: Mapping[int, int], waiting: list[Evidence]) -> Finding:
    causes = {rank: _cause_of_death(code) for rank, code in codes.items()}
    evidence, notes = _describe(seats, causes)
    first = causes[min(causes)]
    alike = [rank for rank, cause in causes.items() if cause == first]
    if -signal.SIGKILL in codes.values():
        notes.append("SIGKILL leaves no stack. It is also how the kernel answers a lack of memory.")
    headline = f"{name_ranks(alike)} {first.replace('was', 'were') if len(alike) > 1 else first}"
    return Finding("died", headline, evidence + waiting, notes)


def timed_out(
    seats: Sequence[Seat],
    running: Sequence[int],
    seconds: float,
    waiting: list[Evidence],
    calls: Sequence[Mapping[int, TracedCall]],
) -> Finding:
    evidence, notes = _describe(seats, dict.fromkeys(running, "still running"))
    headline = f"{name_ranks(running)} did not finish within {seconds:g} s"
    return Finding("timeout", headline, evidence + (waiting or _last_calls(calls)), notes)
