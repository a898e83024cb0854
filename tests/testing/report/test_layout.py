"""The figures and shapes behind a test's page."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.pages import human_bytes, human_seconds
from hyper_parallel.testing.report.calls import describe, find_culprits, last_calls, list_calls
from hyper_parallel.testing.report.timeline import Timeline
from hyper_parallel.testing.report.volume import Traffic, bytes_sent, tabulate
from hyper_parallel.testing.source import Site
from tests.testing.report.helpers import LOG, NEXT, STEP, call, deadlocked, trace


def timeline_of(traced):
    return Timeline([dict(enumerate(lane)) for lane in traced.calls], find_culprits(traced))


@pytest.mark.parametrize(
    ("made", "sent"),
    [
        (call("send", 12, peer=3), [0, 0, 0, 12]),
        (call("send", 12, peer=9), [0, 0, 0, 0]),
        (call("recv", 12, peer=3), [0, 0, 0, 0]),
        (call("broadcast", 12, root=1), [12, 0, 12, 12]),
        (call("broadcast", 12, root=0), [0, 0, 0, 0]),
        (call("scatter", 12, root=1), [3, 0, 3, 3]),
        (call("reduce", 12, root=2), [0, 0, 12, 0]),
        (call("gather", 12, root=1), [0, 0, 0, 0]),
        (call("all_gather", 12, ranks=(1, 3)), [0, 0, 0, 12]),
        (call("reduce_scatter", 12, ranks=(0, 1, 2)), [4, 0, 4, 0]),
        (call("all_to_all", 12), [3, 0, 3, 3]),
        (call("all_reduce", 12), [6, 0, 6, 6]),
        (call("all_reduce", 12, ranks=(1,)), [0, 0, 0, 0]),
        (call("barrier"), [0, 0, 0, 0]),
    ],
)
def test_what_rank_one_sends(made, sent):
    assert bytes_sent(1, [made, made], 4) == [2 * nbytes for nbytes in sent]


def test_a_large_matrix_merges_equal_neighbours():
    traffic = Traffic([[call("all_gather", 8, size=64)]] * 64)
    row = [(cell.targets, cell.nbytes) for cell in traffic.cells if cell.source == 2]
    assert row == [([0, 1], 8), (list(range(3, 64)), 8)]


@given(st.lists(st.tuples(st.sampled_from(["send", "gather"]), st.integers(0, 999)), min_size=40))
def test_both_tables_account_for_every_byte(specs):
    calls = [call(*spec, site=Site("a.py", line, "f")) for line, spec in enumerate(specs)]
    kinds, lines = tabulate([calls, calls[:7]])
    for rows in (kinds, lines):
        assert sum(row.nbytes for row in rows) == sum(c.nbytes for c in calls + calls[:7])
        assert sum(row.calls for row in rows) == len(calls) + 7
    assert lines[-1].label == f"{len(calls) - 30} other lines"


def test_evidence_marks_the_latest_call_of_its_line_and_an_unfinished_one_first():
    calls = [[call("send"), call("send"), call("recv", site=NEXT)], [call("send", end=None)] * 2]
    calls[1].append(call("send"))
    evidence = [Evidence(0, "sent", STEP), Evidence(1, "waits", STEP), Evidence(1, "wrote", LOG)]
    traced = trace(calls, finding=Finding("in-flight", "too soon", evidence))
    assert [culprit.position for culprit in find_culprits(traced)] == [1, 1, None]
    titles = [mark.title for mark in timeline_of(traced).marks]
    assert "rank 1: wrote\ntrain.py:41 in log_loss" in titles


def test_bars_lie_where_their_calls_did():
    calls = [[call("send", start=5, end=7)], [call("recv", start=6, end=None)]]
    timeline = timeline_of(trace(calls))
    assert [bar.path for bar in timeline.bars] == ["M0 4h949.5v16H0", "M475 28h524.5v16H475"]
    assert timeline.ticks[-1] == (950, 2)


def test_a_long_call_lies_under_a_short_one():
    calls = [call("send", start=1, end=3), call("recv", start=2, end=9)]
    assert [bar.kind for bar in timeline_of(trace([calls])).bars] == ["recv", "send"]


def test_one_odd_call_shows_among_thousands():
    calls = [call("all_reduce", start=1 + n, end=2 + n) for n in range(5000)]
    calls[2500] = calls[2500]._replace(kind="barrier")
    bars = {bar.kind: bar.path for bar in timeline_of(trace([calls])).bars}
    assert bars == {
        "all_reduce": "M0 4h475v16H0M475 4h5v8H475M480 4h470v16H480",
        "barrier": "M475 12h5v8H475",
    }


def test_listings_fold_ranks_and_repeats_and_put_the_odd_rank_first():
    traced = deadlocked(size=4, steps=100)
    culprits = find_culprits(traced)
    odd, rest = list_calls(last_calls(traced, culprits), culprits)
    assert (odd.ranks, rest.ranks) == ([0], [1, 2, 3])
    assert [row.numbers for row in odd.rows[-4:]] == ["97-98", "99", "100", "101"]
    assert [row.text for row in rest.rows if row.marked] == [
        "recv from rank 0, 64 B of float32, never completed"
    ]


@pytest.mark.parametrize("found", [True, False])
def test_the_odd_rank_stands_out_where_every_rank_has_its_own_peer(found):
    sites = [NEXT if rank == 5 else STEP for rank in range(8)]
    calls = [[call("recv", peer=7 - rank, site=site, end=None)] for rank, site in enumerate(sites)]
    evidence = [Evidence(rank, f"waits for {7 - rank}", site) for rank, site in enumerate(sites)]
    traced = trace(calls, finding=Finding("deadlock", "stuck", evidence) if found else None)
    culprits = find_culprits(traced)
    assert list_calls(last_calls(traced, culprits), culprits)[0].ranks == [5]
    assert [track.rank for track in timeline_of(traced).tracks if track.marked] == [5] * found


def test_words_and_units():
    assert describe(call("gather", 1536, root=2)) == "gather to rank 2 on [0-3], 1.5 KiB of float32"
    assert describe(call("barrier", dtype=None)) == "barrier on [0-3]"
    assert list(map(human_bytes, (0, 1023, 2**30))) == ["0 B", "1023 B", "1 GiB"]
    assert list(map(human_seconds, (4e-5, 0.0009999, 1234.5))) == ["40 µs", "1 ms", "1234.5 s"]
