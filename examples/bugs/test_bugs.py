import pytest

from examples.bugs.gallery import BUGS
from hyper_parallel.testing import RankFailure, run_ranks


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_fault(bug):
    with pytest.raises(RankFailure) as failure:
        run_ranks(bug.faulty, bug.ranks, **bug.options)
    print(failure.value)
    assert failure.value.kind == bug.kind
    assert bug.expected and not bug.missing_from(str(failure.value))
    run_ranks(bug.fixed, bug.ranks, **bug.options)


@pytest.mark.parametrize(
    "bug",
    [
        pytest.param(bug, id=bug.name, marks=pytest.mark.ranks(bug.ranks, sanitize=True))
        for bug in BUGS
    ],
)
def test_twin(world, bug):
    bug.fixed(world)
