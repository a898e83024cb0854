"""The pure parts: plans, the verifier, the simulator and the pictures."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.core.pipeline import (
    Action,
    Kind,
    ScheduleError,
    planners,
    simulate,
    to_svg,
    to_text,
    verify,
)
from hyper_parallel.core.pipeline.actions import Message, stage_ranks
from hyper_parallel.core.pipeline.program import Move, Transfer
from hyper_parallel.core.pipeline.verifier import check_transfers
from tests.core.pipeline.helpers import STAGES_PER_RANK, every_schedule, random_plan

LOOPED = [planners.looped_bfs, planners.interleaved_1f1b, planners.interleaved_zero_bubble]
COSTS = {"forward": 3, "input_grad": 4, "weight_grad": 2}
sizes = pytest.mark.parametrize(("p", "m"), [(1, 2), (2, 4), (3, 9), (4, 8), (8, 32)])


def parse(*ranks):
    return [[Action(Kind(a[1]), int(a[0]), int(a[2])) for a in rank.split()] for rank in ranks]


@every_schedule
def test_every_small_size_verifies(kind):
    for ranks in range(1, 5):
        for microbatches in range(1, 10):
            stages = ranks * STAGES_PER_RANK[kind]
            assert (
                len(verify(kind.planner(ranks, stages, microbatches), stages, microbatches))
                == ranks
            )


@given(st.sampled_from(LOOPED), st.integers(1, 7), st.integers(1, 4), st.integers(1, 24))
def test_looped_plans_take_any_number_of_microbatches(planner, ranks, chunks, microbatches):
    plan = planner(ranks, ranks * chunks, microbatches)
    verify(plan, ranks * chunks, microbatches)
    assert stage_ranks(plan) == {stage: stage % ranks for stage in range(ranks * chunks)}


@pytest.mark.parametrize("planner", [planners.zbv_zero_bubble, planners.dual_pipe_v])
def test_v_placement(planner):
    assert stage_ranks(planner(3, 6, 6)) == {0: 0, 1: 1, 2: 2, 3: 2, 4: 1, 5: 0}


@sizes
def test_gpipe_and_1f1b_match_their_papers(p, m):
    gpipe, turns = (simulate(f(p, p, m), **COSTS) for f in (planners.gpipe, planners.one_f_one_b))
    assert gpipe.bubble == turns.bubble == (p - 1) * (3 + 6)
    assert gpipe.peak_activations == [m] * p
    assert turns.peak_activations == [p - rank for rank in range(p)]


@sizes
@pytest.mark.parametrize("v", [2, 4])
def test_interleaving_divides_the_bubble_by_the_chunks(p, m, v):
    costs = {name: cost / v for name, cost in COSTS.items()}
    looped, turns = (simulate(planner(p, p * v, m), **costs) for planner in LOOPED[:2])
    assert looped.bubble == turns.bubble == (p - 1) * (3 + 6) / v
    assert looped.peak_activations == [m * v] * p
    assert turns.peak_activations[0] == min(m * v, p * v + p - 1)


@sizes
def test_zero_bubble_family_matches_its_papers(p, m):
    h1 = simulate(planners.interleaved_zero_bubble(p, p, m), **COSTS)
    assert h1.bubble == (p - 1) * (3 + 4 - 2)
    assert h1.peak_activations == [p] * p

    zbv = simulate(planners.zbv_zero_bubble(p, 2 * p, m))
    assert all(spans[-1].end - spans[0].start == 6 * m for spans in zbv.spans), "no gaps"
    assert max(zbv.peak_activations) == 2 * p

    dual = simulate(planners.dual_pipe_v(p, 2 * p, m))
    f, b, w = 1, 2, 1
    # The paper's bound has a forward's result wait for the backward that it is fused with.
    assert dual.bubble == (p - 1) * f <= (p - 1) * ((f + b) + b - 3 * w)
    assert max(dual.peak_activations) == 2 * p + 1


def test_latency_counts_only_between_ranks():
    assert simulate(planners.gpipe(3, 3, 4), latency=0.5).bubble == 2 * (3 + 2 * 0.5)
    assert simulate(planners.looped_bfs(1, 3, 4), latency=0.5).bubble == 0
    with pytest.raises(ValueError, match="negative"):
        simulate(planners.gpipe(1, 1, 1), forward=-1)


@pytest.mark.parametrize(
    ("planner", "stages", "message"),
    [
        (planners.gpipe, 4, "need num_stages=2, not 4"),
        (planners.dual_pipe_v, 6, "need num_stages=4, not 6"),
        (planners.interleaved_1f1b, 3, "not a multiple of the 2 ranks"),
    ],
)
def test_stage_counts_that_do_not_fit(planner, stages, message):
    with pytest.raises(ScheduleError, match=message):
        planner(2, stages, 4)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (parse("0F0 0B0 0F1 0B1", "1F0 1B0"), "stage 1 must take microbatch 1 .* no action"),
        (parse("0F0 0I0", "1F0 1B0"), "stage 0 must take microbatch 0 .* has F, I$"),
        (parse("0F0 0B0 0W0", "1F0 1B0"), "has F, B, W"),
        (parse("0B0 0F0", "1F0 1B0"), "has B, F"),
        (parse("0F0 1F0", "1B0"), "stage 1 is on both rank 0 and rank 1"),
        (parse("0F2", "1F0"), "0F2, outside the 2 stages and 2 microbatches"),
        (parse("0F0", ""), "rank 1 has no actions"),
        ([["0F0"]], "not an Action"),
        (parse("0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"), "deadlocks:\n.*0B0.*\n.*1F1"),
        (parse("1F0 0F0 1B0 0B0 0F1 1F1 1B1 0B1"), "rank 0 cannot run 1F0 before stage 0"),
    ],
)
def test_verifier_refuses(plan, message):
    with pytest.raises(ScheduleError, match=message):
        verify(plan, 2, 2)


def test_crossing_or_misordered_transfers_deadlock():
    def program(*entries):
        return [Transfer(move, Message(*message)) for move, message in entries]

    ahead, behind, later = (0, 1, 1), (1, 0, 0), (0, 1, 2)
    first = program((Move.SEND, ahead), (Move.RECEIVE, behind))
    check_transfers([first, program((Move.RECEIVE, ahead), (Move.SEND, behind))])
    with pytest.raises(ScheduleError, match=r"rank 0 waits to send.*\n.*rank 1 waits to send"):
        check_transfers([first, program((Move.SEND, behind), (Move.RECEIVE, ahead))])
    with pytest.raises(ScheduleError, match="rank 1 waits to receive microbatch 2"):
        check_transfers(
            [
                program((Move.SEND, ahead), (Move.SEND, later)),
                program((Move.RECEIVE, later), (Move.RECEIVE, ahead)),
            ]
        )


@given(st.randoms(), st.integers(1, 4), st.integers(0, 3), st.integers(1, 5))
def test_any_order_that_respects_the_data_verifies(random, ranks, extra, microbatches):
    plan = random_plan(random, ranks, ranks + extra, microbatches)
    programs = verify(plan, ranks + extra, microbatches)
    assert [[entry for entry in p if isinstance(entry, Action)] for p in programs] == plan


def test_text():
    assert to_text(planners.one_f_one_b(2, 2, 2)).splitlines() == [
        "rank 0 0F0 0F1 .   .   0B0---- .   0B1----",
        "rank 1 .   1F0 1B0---- 1F1 1B1----",
    ]


def test_svg_has_a_box_for_each_action_and_keeps_its_title_as_text():
    plan = planners.dual_pipe_v(2, 4, 4)
    root = ElementTree.fromstring(to_svg(plan, "<script> & co"))
    assert [e.text for e in root.findall(".//{*}title")] == [str(a) for rank in plan for a in rank]
    assert root.find("{*}text").text == "<script> & co"


@every_schedule
def test_the_pictures_in_the_docs_are_current(kind):
    picture = Path(__file__).parents[3] / "docs" / "schedules" / f"{kind.__name__}.svg"
    plan = kind.planner(4, 4 * STAGES_PER_RANK[kind], 8)
    assert picture.read_text() == to_svg(plan, kind.__name__)
