import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from hyper_parallel.cli import main
from hyper_parallel.testing import RankFailure, current_world, run_ranks
from hyper_parallel.testing.options import Options
from hyper_parallel.testing.ranks import launch
from hyper_parallel.testing.source import user_site


def test_results_come_in_rank_order():
    scale = torch.tensor([2.0])

    def total(world, offset):
        value = scale * world.rank + offset
        dist.all_reduce(value)
        assert user_site().file == __file__
        return current_world().rank, value

    assert run_ranks(total, 3, 1) == [(rank, torch.tensor([9.0])) for rank in range(3)]
    assert run_ranks(total, 2, 1, backend="gloo") == [(0, 4), (1, 4)]


def test_a_ranks_exception_survives():
    def fail(world):
        if world.rank:
            raise KeyError("lost")
        dist.barrier()

    with pytest.raises(RankFailure, match="ranks 1-2 raised KeyError") as caught:
        run_ranks(fail, 3)
    assert (caught.value.kind, caught.value.ranks) == ("error", (1, 2))
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_failure_ends_what_the_ranks_started(tmp_path):
    def fail(world):
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        raise ValueError

    with pytest.raises(RankFailure):
        run_ranks(fail, 1)
    try:
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        assert child.status() == psutil.STATUS_ZOMBIE or child.wait(20) is None
    except psutil.NoSuchProcess:
        pass


def test_the_callers_own_group_is_left_alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert run_ranks(lambda world: dist.get_world_size(), 2) == [2, 2]
        assert dist.get_world_size() == 1
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "cause"),
    [
        ((print, 0), {}, ValueError, "positive integer"),
        ((2, print), {}, TypeError, "needs a function"),
        ((print, 2), {"sanitise": True}, TypeError, "no option 'sanitise'"),
        ((print, 2), {"backend": "nccl", "device": "cpu"}, ValueError, "must be one of cuda"),
        ((lambda world: run_ranks(print, 1), 1), {}, RankFailure, "inside a rank"),
        ((lambda world: world.mesh(), 1), {}, RankFailure, "at least one axis"),
        ((lambda world: world.mesh(a=0), 1), {}, RankFailure, "positive integer"),
        ((lambda world: world.mesh(a=-1, b=-1), 1), {}, RankFailure, "only one size"),
        ((lambda world: world.mesh(a=2, b=-1), 1), {}, RankFailure, "2 does not divide"),
        ((lambda world: world.mesh(a=2, b=3), 1), {}, RankFailure, "needs 6 ranks"),
    ],
)
def test_bad_input_is_refused(arguments, options, error, cause):
    with pytest.raises(error, match=cause):
        run_ranks(*arguments, **options)


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(body):
        header = "import atexit, os, sys, torch, torch.distributed as dist\n"
        (tmp_path / "train.py").write_text(header + textwrap.dedent(body))
        return "train.py"

    return write


def test_a_torchrun_script_runs_unchanged(script, tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 2")
    path = script("""
        import neighbour
        if __name__ == "__main__":
            assert not dist.is_initialized() and sys.argv[1:] == ["-n", "--sanitize"]
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=size)
            total = torch.tensor(neighbour.VALUE)
            dist.all_reduce(total)
            never_closed = open(f"out{rank}", "w")
            atexit.register(never_closed.write, str(total.item()))
            dist.destroy_process_group()
            sys.exit(0)
    """)
    assert main(["run", "-n", "3", "--report", "report", path, "-n", "--sanitize"]) == 0
    assert [file.read_text() for file in tmp_path.glob("out*")] == ["6"] * 3
    assert (tmp_path / "report" / "index.html").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("dist.init_process_group('gloo')\nif dist.get_rank(): dist.barrier()", "train.py:3"),
        ("if os.environ['RANK'] == '0': dist.init_process_group('gloo')", "init_process_group"),
        ("sys.exit(5)", "exited with code 5"),
        ("def broken(:", "SyntaxError"),
        ("dist.init_process_group(rank=0, world_size=8)", "given rank 0 of 8"),
    ],
)
def test_a_faulty_script_exits_with_1(script, capsys, body, message):
    assert main(["run", "-n", "2", script(body)]) == 1
    assert message in capsys.readouterr().err


def test_a_script_may_ask_for_its_backend_and_leave_abruptly(script):
    body = """
        dist.init_process_group("gloo")
        assert dist.get_backend() == "gloo" and os.path.isabs(__file__)
        dist.barrier()
        os._exit(0)
    """
    assert main(["run", "-n", "2", script(body)]) == 0


def test_bad_usage_exits_with_2(script):
    assert main(["run", "-n", "0", script("")]) == 2
    assert main(["run", "-n", "2", "absent.py"]) == 2
    assert main(["run", "-n", "2", "--report", sys.executable, script("")]) == 2


def test_no_rank_is_forked_once_autograd_has_threads():
    def check():
        Path("/proc/thread-self/comm").write_text("pt_autograd_0")  # As torch names them.
        return launch.can_fork(Options(), autograd_has_run=False)

    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(check).result()
