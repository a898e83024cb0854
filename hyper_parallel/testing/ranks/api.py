"""Run a function on several ranks, without pytest."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from hyper_parallel.testing import report
from hyper_parallel.testing.findings import RankFailure, name_ranks
from hyper_parallel.testing.options import Options, check_size
from hyper_parallel.testing.ranks import coverage, devices, launch
from hyper_parallel.testing.ranks.job import Job, Outcome
from hyper_parallel.testing.ranks.pool import Pool
from hyper_parallel.testing.ranks.runtime import Rank
from hyper_parallel.testing.ranks.supervisor import run_job
from hyper_parallel.testing.source import is_user_file, summarise
from hyper_parallel.testing.world import World


class _Raised(NamedTuple):
    summary: str
    stack: str
    pickled: bytes | None


def run_ranks(fn: Callable[..., Any], size: int, *args: Any, **options: Any) -> list[Any]:
    """Call `fn(world, *args)` on `size` fresh ranks, and return the results in rank order.

    `options` are the command line's: backend, device, target, sanitize, seed, timeout, report.
    A finding, or an exception in a rank, raises `RankFailure`.
    """
    __tracebackhide__ = True
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"run_ranks has no option {unknown[0]!r}; it has {', '.join(known)}")
    if not callable(fn):
        raise TypeError(f"run_ranks needs a function to call, not {fn!r}")
    name = getattr(fn, "__qualname__", repr(fn))
    return run_function(fn, args, name, size, Options(**options), own_group=False)


def run_function(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    name: str,
    size: int,
    options: Options,
    own_group: bool,
) -> list[Any]:
    __tracebackhide__ = True
    check_size(size)
    if World.active is not None:
        raise RuntimeError("run_ranks cannot be called inside a rank")
    report_directory = Path(options.report).resolve() if options.report else None
    if report_directory:
        report.start_report(report_directory)
    with contextlib.ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ranks-")))
        if not devices.held():
            cleanup.callback(devices.release)
        pool = Pool(_launcher(fn, args, size, options), size, options, directory)
        cleanup.callback(pool.close)
        job = Job(None, options, directory / "shared", last=True, own_group=own_group)
        outcome = run_job(pool, job)
    coverage.save()
    message = _explain(outcome)
    if report_directory:
        verdict = "failed" if outcome.kind else "passed"
        report.save_trace(report_directory, outcome.trace(name, verdict, options, message))
        report.finish_report(report_directory)
    if outcome.kind is None:
        return [] if own_group else [cloudpickle.loads(outcome.results[r]) for r in range(size)]
    raise RankFailure(outcome.kind, message, outcome.ranks) from _own_exception(outcome)


def _launcher(
    fn: Callable[..., Any], args: tuple[Any, ...], size: int, options: Options
) -> launch.Launcher:
    program = functools.partial(_serve, fn, args)
    if launch.can_fork(options, autograd_has_run=True):
        launch.preload()
        return launch.Forker(program)
    environment = devices.acquire(options, size)
    with contextlib.ExitStack() as registered:
        # A test module can often be imported only by pytest, so its code travels by value.
        module = sys.modules.get(getattr(fn, "__module__", ""))
        if module is not None and is_user_file(getattr(module, "__file__", None) or "<"):
            cloudpickle.register_pickle_by_value(module)
            registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return launch.Interpreters(program, environment)


def _serve(fn: Callable[..., Any], args: tuple[Any, ...], seat: launch.Seat) -> None:
    rank = Rank(seat)

    def execute(job: Job) -> bytes | _Raised | None:
        try:
            result = fn(rank.world, *args)
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError("run_ranks cannot run an async function")
            return cloudpickle.dumps(result)
        except BaseException as error:
            own = rank.fail(error)
            return None if own is None else _raised(own)

    rank.serve(execute)


def _raised(error: BaseException) -> _Raised:
    frames = error.__traceback__
    while frames is not None and not is_user_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    stack = "".join(traceback.format_exception(type(error), error, frames))
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    return _Raised(summarise(error), stack, pickled)


def _explain(outcome: Outcome) -> str:
    if outcome.finding is not None or outcome.kind is None:
        return str(outcome.finding or "")
    alike: dict[str, list[int]] = {}
    for rank in outcome.ranks:
        alike.setdefault(outcome.results[rank].stack, []).append(rank)
    summary = outcome.results[outcome.ranks[0]].summary
    if outcome.kind == "error":
        headline = f"error: {name_ranks(next(iter(alike.values())))} raised {summary}"
    else:
        headline = summary.partition(": ")[2]
    return "\n\n".join([headline, *(f"{name_ranks(r)}:\n{stack}" for stack, r in alike.items())])


def _own_exception(outcome: Outcome) -> BaseException | None:
    if outcome.finding is None:
        with contextlib.suppress(Exception):  # Many exceptions cannot be pickled and read back.
            return cloudpickle.loads(outcome.results[outcome.ranks[0]].pickled)
    return None
