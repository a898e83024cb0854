import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hyper_parallel.testing import RankFailure, run_ranks
from tests.testing.programs import execute, is_faulty, is_harmless, make_groups, mutants, programs

MUTATIONS = "size dtype op root direction kind read write drop repeat swap"


@pytest.mark.parametrize(
    "watched",
    [
        pytest.param(False, marks=pytest.mark.ranks(2, 4)),
        pytest.param(True, marks=pytest.mark.ranks(3, sanitize=True)),
    ],
)
def test_legal_programs_pass_with_the_right_values(world, watched):
    groups = make_groups(world)

    @given(programs(world.size))
    def check(program):
        assert is_harmless(program)
        execute(world, program, groups)

    check()


def verdict(program, **options):
    try:
        run_ranks(execute, len(program), program, **options)
    except RankFailure as failure:
        return failure
    return None


@st.composite
def mutated(draw, mutation):
    program = draw(st.integers(2, 4).flatmap(programs))
    choices = [
        (rank, changed)
        for rank, calls in enumerate(program)
        for index in range(len(calls))
        if (changed := mutants(calls, index).get(mutation)) not in (None, calls)
    ]
    assume(choices)
    rank, changed = draw(st.sampled_from(choices))
    return [*program[:rank], changed, *program[rank + 1 :]]


@pytest.mark.parametrize("mutation", MUTATIONS.split())
def test_one_mutation_is_reported_or_harmless(mutation):
    @settings(max_examples=20 if mutation == "swap" else 5)
    @given(mutated(mutation), st.booleans())
    def check(program, sanitize):
        failure = verdict(program, sanitize=sanitize)
        if failure is None:  # So every rank has checked all of its values.
            assert not is_faulty(program)
            return
        assert not is_harmless(program), failure
        misused = mutation in ("read", "write")
        assert failure.kind in (
            ["in-flight"] if misused else ["deadlock", "mismatch", "unportable"]
        )
        assert "programs.py:" in str(failure)

    check()


@settings(max_examples=5)
@given(st.sampled_from(["size", "drop", "swap"]).flatmap(mutated))
def test_the_same_seed_gives_the_same_finding(program):
    assert len({str(verdict(program, seed=7)) for _ in range(3)}) == 1
