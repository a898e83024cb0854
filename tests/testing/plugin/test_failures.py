"""What a failure on some ranks looks like, and what it leaves behind."""

import time


def test_the_first_cause_leads_and_the_next_test_runs_clean(run, pytester):
    start = time.monotonic()
    reports = run("""
        pytestmark = pytest.mark.ranks(4)

        @pytest.fixture
        def cleaned(world):
            yield
            open(f"cleaned{world.rank}", "w").close()

        def test_one(world, cleaned):
            print("odd" if world.rank % 2 else "even")
            if world.rank == 3:
                time.sleep(600)
            assert world.rank + 1 != 3
            dist.barrier()

        def test_all():
            assert [1, 2] == [1, 3]

        def test_two_ways(world):
            assert world.rank, "first"
            raise KeyError("second")

        def test_finally(world):
            try:
                if world.rank == 1:
                    raise ValueError("the cause")
                dist.all_reduce(torch.ones(1))
            finally:
                dist.barrier()

        def test_handled(world):
            try:
                1 / world.rank
            except ZeroDivisionError:
                dist.barrier()

        def test_clean(): dist.barrier()
    """)
    assert time.monotonic() - start < 300
    one = reports["test_one"]
    assert (
        one.longreprtext.startswith("rank 2 failed") and "assert (2 + 1) != 3" in one.longreprtext
    )
    assert one.sections == [
        ("Captured stdout call (ranks 0, 2)", "even\n"),
        ("Captured stdout call (ranks 1, 3)", "odd\n"),
    ]
    assert len(list(pytester.path.glob("cleaned*"))) == 4
    assert reports["test_all"].longreprtext.startswith("ranks 0-3 failed")
    assert "ranks 1-3 also failed" in reports["test_two_ways"].longreprtext
    assert reports["test_finally"].longrepr.reprcrash.message == "rank 1: ValueError: the cause"
    assert reports["test_handled"].longreprtext.startswith("deadlock: ")
    assert reports["test_clean"].passed


def test_a_barrier_in_teardown_hides_no_failure_and_adds_none(pytester, write):
    write("""
        pytestmark = pytest.mark.ranks(2)

        class Case(unittest.TestCase):
            def tearDown(self): dist.barrier()

            def test_method(self):
                self.assertEqual(self.world.rank, 0)
                dist.all_reduce(torch.ones(1))

            @unittest.expectedFailure
            def test_expected(self): self.assertEqual(self.world.rank, 0)

        @pytest.fixture
        def synchronised():
            yield
            dist.barrier()

        def test_function(world, synchronised):
            assert world.rank == 0
    """)
    result = pytester.runpytest()
    result.assert_outcomes(failed=2, xfailed=1)
    result.stdout.fnmatch_lines(["FAILED *test_method - rank 1: AssertionError: 1 != 0"])


def test_ranks_that_crash_exit_or_spin(run):
    reports = run("""
        pytestmark = pytest.mark.ranks(2)

        def test_crash(world):
            if world.rank:
                print("last words", flush=True)
                os.kill(os.getpid(), signal.SIGSEGV)
            dist.barrier()

        def test_killed(world):
            if world.rank: os.kill(os.getpid(), signal.SIGKILL)

        def test_hard_exit(): os._exit(0)

        def test_soft_exit(world):
            if world.rank: sys.exit(3)

        @pytest.mark.ranks(2, timeout=0.3)
        def test_spin(world):
            while world.rank: pass
            dist.barrier()

        @pytest.mark.ranks(1, timeout=0.3)
        def test_deaf():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(600)

        @pytest.mark.ranks(2, expect="died")
        def test_expected(): os.abort()

        @pytest.mark.ranks(2, expect="deadlock")
        def test_nothing_found(): pass

        @pytest.mark.ranks(2, expect="deadlock")
        def test_other_kind(world): dist.all_reduce(torch.ones(world.rank))

        @pytest.mark.ranks(2, expect="deadlock")
        def test_error_instead(): raise ValueError
    """)
    text = {name: report.longreprtext for name, report in reports.items()}
    assert text["test_crash"].startswith("died: rank 1 was killed by SIGSEGV")
    assert "test_it.py:8 in test_crash" in text["test_crash"]
    assert reports["test_crash"].capstdout == "last words\n"
    assert "SIGKILL" in text["test_killed"]
    assert text["test_hard_exit"].startswith("died: ranks 0-1 exited with code 0")
    assert text["test_soft_exit"].startswith("died: rank 1 exited with code 3")
    assert text["test_spin"].startswith("timeout: rank 1 ") and "test_it.py:21" in text["test_spin"]
    assert text["test_deaf"].startswith("timeout: ")
    assert reports["test_expected"].passed
    assert "ran clean" in text["test_nothing_found"]
    assert text["test_other_kind"].startswith("mismatch: ")
    assert reports["test_error_instead"].failed


def test_a_world_that_cannot_fit_is_refused(run, monkeypatch):
    for launcher in ("Template", "Interpreters"):
        monkeypatch.setattr(f"hyper_parallel.testing.ranks.launch.{launcher}.rank_bytes", 2**50)
    report = run("@pytest.mark.ranks(2)\ndef test_it(): pass")["test_it"]
    assert report.failed and "cannot fit in memory" in report.longreprtext


def test_many_tests_leak_no_descriptors_or_objects(run):
    reports = run("""
        import gc, psutil
        levels = []

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("index", range(60))
        def test_it(world, index):
            group = world.mesh(a=2, b=1).get_group("a")
            dist.all_reduce(torch.ones(50_000), group=group, async_op=True).wait()
            if index in (9, 59):
                gc.collect()
                me = psutil.Process()
                tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
                descriptors = [each.num_fds() for each in (me, me.parent(), me.parent().parent())]
                levels.append((tensors, descriptors))
                assert levels[0] == levels[-1]
    """)
    assert [report.longreprtext for report in reports.values() if not report.passed] == []
