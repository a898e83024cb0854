"""Keep Hypothesis on every rank at the same example.

The ranks share a seed, and after each example they vote, so that all see it pass, fail or be
rejected, and all shrink alike.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from hyper_parallel.testing.ranks.link import Stranded
from hyper_parallel.testing.ranks.runtime import Rank


class _FailedOnPeer(Exception):
    pass


class _FailedAlone(BaseException):
    """Carries a failure past Hypothesis: the peers are stranded, so it cannot be shrunk."""


def unwrap(error: BaseException) -> BaseException:
    """The exception that the user's code raised, on this rank or another."""
    if isinstance(error, _FailedAlone):
        return error.args[0]
    return Stranded() if isinstance(error, _FailedOnPeer) else error


@contextlib.contextmanager
def for_hypothesis(item: pytest.Item, rank: Rank) -> Iterator[None]:
    if "hypothesis" not in sys.modules:
        yield
        return
    import hypothesis

    with pytest.MonkeyPatch.context() as patch:
        test = getattr(item, "function", None)
        own: Any = getattr(test, "_hypothesis_internal_use_settings", hypothesis.settings.default)
        seeded = own.derandomize or getattr(test, "_hypothesis_internal_use_seed", None) is not None
        if hypothesis.core.global_force_seed is None and not seeded:
            patch.setattr(hypothesis.core, "global_force_seed", rank.world.options.seed)
        if test is not None and hypothesis.is_hypothesis_test(test) and hasattr(test, "hypothesis"):
            # Each of these would depend on a rank's own clock, files or lines run.
            shared = hypothesis.settings(
                own,
                deadline=None,
                database=None,
                report_multiple_bugs=False,
                phases=[phase for phase in own.phases if phase is not hypothesis.Phase.explain],
                suppress_health_check=[*own.suppress_health_check, hypothesis.HealthCheck.too_slow],
            )
            patch.setattr(test, "_hypothesis_internal_use_settings", shared)
            patch.setattr(test.hypothesis, "inner_test", _voting(test.hypothesis.inner_test, rank))
        yield


def _voting(test: Callable[..., Any], rank: Rank) -> Callable[..., Any]:
    import hypothesis

    @functools.wraps(test)
    def example(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = None
        try:
            result, vote = test(*args, **kwargs), "passed"
        except hypothesis.errors.UnsatisfiedAssumption:
            vote = "rejected"
        except (Exception, pytest.fail.Exception) as error:
            if rank.link.ask(("vote", "failed")):
                raise
            drawn = ", ".join(f"{name}={value!r}" for name, value in kwargs.items())
            note = f"Falsifying example, not shrunk: {test.__name__}({drawn})"
            error.__notes__ = [*getattr(error, "__notes__", ()), note]
            raise _FailedAlone(error) from None
        votes = rank.link.ask(("vote", vote))
        if "failed" in votes:
            raise _FailedOnPeer
        hypothesis.assume("rejected" not in votes)
        return result

    return example
