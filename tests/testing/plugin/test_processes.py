"""What needs a pytest process of its own: signals, terminals, xdist and coverage."""

import os
import signal
import subprocess
import sys
import time

import coverage
import pexpect
import psutil
import pytest


@pytest.fixture(autouse=True)
def without_our_coverage(monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)


def test_loading_the_plugin_imports_no_torch(pytester):
    pytester.makepyfile("import sys\ndef test_it(): assert 'torch' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_ending_pytest_leaves_nothing(pytester, write, number):
    write("""
        @pytest.mark.ranks(3)
        def test_it(world):
            import subprocess
            subprocess.Popen(["sleep", "600"])
            dist.all_reduce(torch.ones(100_000))
            open(f"started{world.rank}", "w").close()
            while world.rank: pass
            dist.barrier()
    """)
    shared_before = set(os.listdir("/dev/shm"))
    process = psutil.Popen(
        [sys.executable, "-m", "pytest"],
        stdout=subprocess.DEVNULL,
        # A shell's background job hands down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while len(list(pytester.path.glob("started*"))) < 3:
        assert process.poll() is None
        time.sleep(0.05)
    family = process.children(recursive=True)
    assert len(family) == 7 and not any(member.net_connections() for member in family)
    process.send_signal(number)
    process.wait(60)
    _, alive = psutil.wait_procs(family, timeout=20)
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in alive)
    assert set(os.listdir("/dev/shm")) <= shared_before


def test_debuggers_take_turns_while_the_others_wait(pytester, write):
    write("""
        @pytest.mark.ranks(3, timeout=1)
        def test_breakpoint(world):
            mark = 100 + world.rank
            if world.rank:
                breakpoint()
            dist.barrier()

        @pytest.mark.ranks(3)
        def test_post_mortem(world):
            mark = 200 + world.rank
            assert world.rank != 2
            dist.barrier()
    """)
    terminal = pexpect.spawn(
        sys.executable, ["-m", "pytest", "--pdb"], timeout=120, encoding="utf8"
    )
    seen = []
    for pause in (1.2, 0, 0):
        terminal.expect(r"\[rank (\d)\] \(Pdb\)")
        rank = int(terminal.match[1])
        time.sleep(pause)  # Longer than the timeout.
        terminal.sendline("p mark * 2")
        terminal.expect(r"(\d{3})\s+\[rank \d\] \(Pdb\)")
        seen.append((rank, int(terminal.match[1]) // 2))
        terminal.sendline("c")
    terminal.expect("1 failed.*1 passed")
    terminal.close()
    assert sorted(seen) == [(1, 101), (2, 102), (2, 202)]


@pytest.mark.parametrize(
    "command",
    [
        "coverage run --branch --include=library.py -m pytest",
        "pytest --cov=library -n 1 --junitxml=out.xml",
    ],
)
def test_coverage_sees_a_line_that_one_rank_ran(pytester, write, command):
    pytester.makepyfile(
        library="def f(rank):\n  if rank == 2:\n    return 1\n  if rank > 2:\n    return 2"
    )
    write("""
        import library
        @pytest.mark.ranks(3)
        def test_it(world):
            assert not library.f(world.rank)
            dist.barrier()
    """)
    result = pytester.run(sys.executable, "-m", *command.split())
    result.stdout.fnmatch_lines(["rank 2 failed:", "E*assert not 1", "*1 failed*"])
    data = coverage.CoverageData(str(pytester.path / ".coverage"))
    data.read()
    contexts = data.contexts_by_lineno(str(pytester.path / "library.py"))
    assert (contexts[3], sorted(contexts[4])) == (["rank 2"], ["rank 0", "rank 1"])
    assert 5 not in contexts
