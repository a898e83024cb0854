"""gloo takes the path that accelerators take: fresh interpreters, which collect for themselves."""

import pytest
import torch

from hyper_parallel.testing.ranks import devices


def test_gloo_runs_warm_and_explains_failures(run, pytester):
    reports = run(
        """
        pytestmark = pytest.mark.ranks(2)

        @pytest.mark.parametrize("members", [[0, 1], [1]])
        def test_warm(world, members):
            assert (world.backend, dist.get_backend()) == ("gloo", "gloo")
            with open(f"pid{world.rank}", "a") as log: print(os.getpid(), file=log)
            group, value = dist.new_group(members), torch.ones(1)
            if world.rank in members:
                dist.all_reduce(value, group=group)
                assert value == len(members)

        @pytest.mark.ranks(2, expect="deadlock")
        def test_needs_fake(): pass

        def test_fails(world):
            assert world.rank == 0
            dist.barrier()

        @pytest.mark.ranks(2, timeout=2)
        def test_hangs(world):
            dist.barrier()
            dist.recv(torch.ones(1), 1 - world.rank)
    """,
        "--ranks-backend=gloo",
    )
    assert [r.outcome for r in reports.values()] == [*["passed"] * 2, "skipped", *["failed"] * 2]
    assert len(set((pytester.path / "pid0").read_text().split())) == 1
    assert reports["test_fails"].longreprtext.startswith("rank 1 failed")
    hang = reports["test_hangs"].longreprtext
    assert hang.startswith("timeout: ranks 0-1 ")
    assert "call 2: recv on [0-1]" in hang and "test_it.py:24 in test_hangs" in hang


@pytest.mark.parametrize(
    "options", ["--ranks-backend=nccl", "--ranks-backend=hccl", "--ranks-device=cuda"]
)
def test_too_few_devices(pytester, write, monkeypatch, options):
    if torch.accelerator.is_available():
        monkeypatch.setattr(devices, "_visible", lambda device_type: ([], "none are visible"))
    write("@pytest.mark.ranks(1, 2)\ndef test_it(): pass")
    result = pytester.runpytest(options)
    result.assert_outcomes(skipped=2)
    result.stdout.fnmatch_lines(
        ["*2 tests skipped for lack of devices*", "* skipped: * needs 1 *, but *"]
    )
    pytester.runpytest(options, "--ranks-require").assert_outcomes(failed=2)
