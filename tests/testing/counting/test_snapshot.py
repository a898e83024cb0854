from collections import Counter

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.testing import CommMode, options
from hyper_parallel.testing.counting import snapshot_format as text
from hyper_parallel.testing.options import Options, RunningTest

ONE_CALL = """\
communication snapshot, version 1
recorded on rank 0 of 4

rank 0:
  forward   all_reduce      1 x 8 B float32  on all
"""


@pytest.fixture
def start(lone_rank, monkeypatch, tmp_path):
    """Begin a run of a test in `tmp_path`, and return where its snapshot belongs."""

    def start(update=False):
        test = RunningTest(tmp_path / "test_a.py", "test_b", "test_a.py::test_b")
        monkeypatch.setattr(options, "session_test", test)
        monkeypatch.setattr(options, "session_options", Options(update_snapshots=update))
        return tmp_path / "snapshots" / "test_a" / "test_b.txt"

    return start


def counted(calls=1):
    with CommMode() as comm:
        for _ in range(calls):
            dist.all_reduce(torch.ones(2))
    return comm


def stored(start, data):
    path = start()
    path.parent.mkdir(parents=True)
    path.write_bytes(data)
    return path


def test_missing_then_written_then_compared(start):
    path = start()
    with pytest.raises(AssertionError, match=r"test_b.txt is missing.*--ranks-update-snapshots"):
        counted().assert_snapshot()
    assert not path.parent.exists()
    start(update=True)
    counted().assert_snapshot()
    assert path.read_text() == ONE_CALL
    start()
    counted().assert_snapshot()
    start()
    with pytest.raises(
        AssertionError, match=r"(?s)- .* 1 x 8 B.*\+ .* 2 x 8 B.*test_snapshot.py:\d+"
    ):
        counted(2).assert_snapshot()


def test_several_snapshots_in_one_test(start):
    folder = start(update=True).parent
    for name in (None, None, "warm", "warm", "../a/b", "..?a?b"):
        counted().assert_snapshot(name)
    names = {path.name for path in folder.iterdir()}
    assert len(names) == 5
    assert {"test_b.txt", "test_b.2.txt", "test_b.warm.txt"} < names
    with pytest.raises(ValueError, match="two different snapshots named 'warm'"):
        counted(2).assert_snapshot("warm")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(start, encoding):
    stored(start, ONE_CALL.replace("\n", " \r\n").rstrip().encode(encoding))
    counted().assert_snapshot()


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        (ONE_CALL.encode(), b"", 1),
        (b"of 4", b"of four", 2),
        (b"rank 0 of", b"rank 7 of", 2),
        (b"rank 0:", b"<<<<<<< HEAD", 4),
        (b"rank 0:", b"ranks 0-1:", 4),
        (b"all_reduce", b"allreduce", 5),
        (b"float32", b"fl\xffat32", 5),
        (b"on all\n", b"on a", 5),
    ],
)
def test_a_damaged_file_names_its_line_and_can_be_rewritten(start, old, new, line):
    path = stored(start, ONE_CALL.encode().replace(old, new))
    with pytest.raises(AssertionError, match=f"test_b.txt:{line}: damaged snapshot"):
        counted().assert_snapshot()
    start(update=True)
    counted().assert_snapshot()
    assert path.read_text() == ONE_CALL


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("version 1", "version 2", ValueError, "upgrade"),
        ("of 4", "of 8", AssertionError, "of 8 ranks, not 4"),
        ("rank 0", "rank 1", AssertionError, "lacks rank 0"),
    ],
)
def test_a_file_for_another_run(start, old, new, error, message):
    stored(start, ONE_CALL.replace(old, new).encode())
    with pytest.raises(error, match=message):
        counted().assert_snapshot()


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [((5,), "itself"), ((1, 3), "2 ranks 2 apart"), ((1, 2), "[1-2]"), ((0, 1, 5), "[0-1, 5]")],
)
def test_group_names(ranks, expected):
    assert text.describe_group(ranks, 8) == expected


ROWS = st.builds(
    text.Row,
    st.sampled_from(["forward", "backward"]),
    st.sampled_from(["reduce", "reduce_scatter", "send"]),
    st.integers(0, 2),
    st.sampled_from(["-", "int64"]),
    st.sampled_from(["all", "[0, 2-3]", "2 ranks 4 apart"]),
    st.sampled_from(["", "any", "-1"]),
    st.sampled_from(["", '""', '"layers.10"', r'"a \" b\n"']),
)


def test_text_round_trips(tmp_path):
    @given(st.dictionaries(st.integers(0, 7), st.lists(ROWS).map(Counter), min_size=1))
    def check(by_rank):
        (tmp_path / "s.txt").write_text(text.render(text.Snapshot(8, by_rank)))
        assert text.parse(tmp_path / "s.txt") == (8, by_rank)

    check()


def mixed_step(world):
    mesh = world.mesh(dp=2, tp=2)
    x = torch.ones(4, device=world.device)
    with CommMode() as comm:
        dist.barrier()
        for _ in range(3):
            dist.all_reduce(x, group=mesh.get_group("tp"))
        dist.send(x, world.rank + 2) if world.rank < 2 else dist.recv(x, world.rank - 2)
    return comm


@pytest.mark.ranks(4)
def test_the_committed_file_fits_every_backend(world):
    mixed_step(world).assert_snapshot()


@pytest.mark.ranks(4)
def test_ranks_write_one_file_and_fold_together(world, monkeypatch):
    monkeypatch.setattr(world, "options", Options(update_snapshots=True))
    monkeypatch.setattr(world, "test", world.test._replace(path=world.tmp_path / "test_a.py"))
    mixed_step(world).assert_snapshot()
    dist.barrier()
    (path,) = (world.tmp_path / "snapshots" / "test_a").iterdir()
    assert path.read_text() == (
        "communication snapshot, version 1\n"
        "recorded on ranks 0-3 of 4\n\n"
        "ranks 0-3:\n"
        "  forward   all_reduce      3 x 16 B float32  on 2 ranks 1 apart\n"
        "  forward   barrier         1 x 0 B -  on all\n\n"
        "ranks 0-1:\n"
        "  forward   send            1 x 16 B float32  on all  peer +2\n\n"
        "ranks 2-3:\n"
        "  forward   recv            1 x 16 B float32  on all  peer -2\n"
    )


SUITE = """
import pytest, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from hyper_parallel.testing import CommMode

def pin():
    with CommMode() as comm:
        dist.all_reduce(torch.ones(2))
    comm.assert_snapshot()

@pytest.mark.ranks(1, 2)
def test_on_ranks():
    pin()

def test_alone():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        pin()
    finally:
        dist.destroy_process_group()
"""


def test_the_command_line_option(pytester):
    pytester.makepyfile(test_a=SUITE)
    pytester.runpytest().assert_outcomes(failed=3)
    pytester.runpytest("--ranks-update-snapshots").assert_outcomes(passed=3)
    pytester.runpytest().assert_outcomes(passed=3)
    folder = pytester.path / "snapshots" / "test_a"
    assert len(list(folder.iterdir())) == 3
    assert (folder / "test_alone.txt").read_text() == ONE_CALL


def test_outside_pytest_the_calling_function_names_the_file(start, monkeypatch, tmp_path):
    start(update=True)
    monkeypatch.setattr(options, "session_test", None)
    exec(compile("comm.assert_snapshot('a')", tmp_path / "train.py", "exec"), {"comm": counted()})
    assert (tmp_path / "snapshots" / "train" / "module.a.txt").read_text() == ONE_CALL
