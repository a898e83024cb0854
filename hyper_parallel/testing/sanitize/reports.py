"""Put two clashing accesses into words, with the synchronisation that is missing."""

import os

from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.sanitize.clocks import Step, Timeline
from hyper_parallel.testing.sanitize.storages import Access, EarlyFree
from hyper_parallel.testing.sanitize.tensors import Region
from hyper_parallel.testing.source import is_user_file

HOST = Timeline("the host")

_HARNESS = os.path.dirname(os.path.dirname(__file__))
_WRAPPERS = ("/functional.py", "/_tensor.py", "/graph.py")


def clash(rank: int, earlier: Access, later: Access, region: Region, pinned: bool) -> Finding:
    buffer = _name_buffer(region, pinned)
    first, second = earlier.step, later.step
    evidence = [_evidence(rank, earlier), _evidence(rank, later)]
    if first.in_flight:
        verb = "written" if later.written else "read"
        use = f"handed to {second.name}" if second.communicates else verb
        return _in_flight(first, f"{buffer} is {use}", evidence)
    before, after = _stream_of(first), _stream_of(second)
    if after is HOST:
        missing = (
            f"the host must wait for {before.name} in between: call synchronize() on that stream, "
            "or on an event recorded on it."
        )
    else:
        missing = (
            f"{after.name} must wait for {before.name} in between: call wait_stream(), or "
            "wait_event() on an event recorded after the first access."
        )
    notes = [f"Missing: {missing}"]
    if first.communicates:
        notes.append(f"Waiting for {first.name} held back only {before.name}.")
    headline = f"{before.name} and {after.name} use {buffer} with nothing ordering them"
    return Finding("race", headline, evidence, [*notes, *_origins(before, after)])


def resized_in_flight(rank: int, owner: Access, resize: Evidence) -> Finding:
    return _in_flight(owner.step, "a buffer is freed or resized", [_evidence(rank, owner), resize])


def early_free(rank: int, free: EarlyFree, reuse: Access | None = None) -> Finding:
    user = _stream_of(free.use.step)
    evidence = [_evidence(rank, free.use), Evidence(rank, free.action, free.site)]
    if reuse:
        action = f"may get the same memory for {_operation(reuse.step)}"
        evidence.append(Evidence(rank, action, reuse.step.site))
    missing = (
        f"Missing: call record_stream() on the tensor with {user.name}, or make {free.home.name}, "
        f"which allocated it and will reuse it, wait for {user.name} (wait_stream() or an event)."
    )
    headline = f"a buffer is freed while {user.name} may still be using it"
    return Finding("race", headline, evidence, [missing, *_origins(user, free.home)])


def _in_flight(owner: Step, what: str, evidence: list[Evidence]) -> Finding:
    missing = f"Missing: wait() on the work of {owner.name}, in between."
    return Finding("in-flight", f"{what} while {owner.name} owns it", evidence, [missing])


def _stream_of(step: Step) -> Timeline:
    """The stream that stands for `step` in the user's eyes."""
    return (step.timeline.waiter if step.communicates else None) or step.timeline


def _evidence(rank: int, access: Access) -> Evidence:
    verb = "writes" if access.written else "reads"
    return Evidence(rank, f"{verb} it in {_operation(access.step)}", access.step.site)


def _operation(step: Step) -> str:
    if step.communicates:
        return step.name
    text = step.name.removeprefix("_").replace("local_scalar_dense", "item")
    file = step.caller.co_filename if step.caller else _HARNESS
    if not is_user_file(file) and not file.startswith(_HARNESS) and not file.endswith(_WRAPPERS):
        text += f" (from {os.path.basename(file)}, line {step.caller_line})"
    return f"{text} on {step.timeline.name}"


def _name_buffer(region: Region, pinned: bool) -> str:
    if region is None:
        return "a buffer"
    _, shape, _, dtype = region
    return f"{'pinned ' if pinned else ''}{str(dtype).removeprefix('torch.')}{list(shape)}"


def _origins(*streams: Timeline) -> list[str]:
    return [
        f"{stream.name.capitalize()} was made at {stream.created}."
        for stream in dict.fromkeys(streams)
        if stream.created
    ]
