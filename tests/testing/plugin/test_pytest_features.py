"""pytest stays pytest."""

import xml.etree.ElementTree as ElementTree

import hypothesis  # noqa: F401  (loaded before pytester's snapshot of the modules)
import pytest


def outcomes(reports):
    return {
        name: f"x{report.outcome}" if hasattr(report, "wasxfail") else report.outcome
        for name, report in reports.items()
    }


def test_the_marker_goes_anywhere_and_the_closest_wins(run):
    reports = run("""
        pytestmark = pytest.mark.ranks(2)

        def test_module(world):
            assert world.size == 2

        @pytest.mark.ranks(1, 3)
        class TestClass:
            @pytest.mark.parametrize("x", ["a", pytest.param("b", marks=pytest.mark.ranks(2))])
            def test_method(self, world, x, request):
                assert request.node.name.endswith(f"ranks{world.size}]" if x == "a" else "[b]")

        @pytest.mark.ranks(1, 2)
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                cls.group = dist.new_group()

            def test_first(self):
                self.assertEqual(self.group.size(), self.world.size)
                dist.barrier(self.group)

            def test_second(self):
                dist.barrier(self.group)
    """)
    assert set(outcomes(reports).values()) == {"passed"}
    assert list(reports) == [
        "test_module",
        *(f"TestClass::test_method[{id}]" for id in ("a-ranks1", "a-ranks3", "b")),
        *(f"Case::test_{name}[ranks{size}]" for name in ("first", "second") for size in (1, 2)),
    ]


def test_skips_and_expected_failures(run):
    reports = run("""
        pytestmark = pytest.mark.ranks(2)

        @pytest.mark.skipif(True, reason="marked")
        def test_marked(): assert False

        def test_all_skip(): pytest.skip("everyone")

        def test_one_skips(world):
            if world.rank: pytest.skip("rank 1")

        def test_one_skips_a_barrier(world):
            if world.rank: pytest.skip("rank 1")
            dist.barrier()

        @pytest.mark.xfail(strict=True)
        def test_one_xfails(world):
            assert world.rank == 0

        @pytest.mark.xfail(strict=True)
        def test_strict(): pass

        @pytest.mark.xfail(raises=KeyError)
        def test_other_error(world): raise (ValueError if world.rank else KeyError)()

        @pytest.mark.xfail
        def test_xfailed_finding(world):
            if world.rank: dist.barrier()

        def test_late_marker(world, request):
            request.applymarker(pytest.mark.xfail)
            if world.rank: dist.barrier()

        def test_imperative(world):
            if world.rank: pytest.xfail("known")
            dist.barrier()

        def test_raises():
            with pytest.raises(ZeroDivisionError): 1 / 0

        @pytest.mark.ranks(2, backends=["gloo"])
        def test_backends(): assert False
    """)
    assert outcomes(reports) == {
        "test_marked": "skipped",
        "test_all_skip": "skipped",
        "test_one_skips": "skipped",
        "test_one_skips_a_barrier": "failed",
        "test_one_xfails": "xskipped",
        "test_strict": "failed",
        "test_other_error": "failed",
        "test_xfailed_finding": "xskipped",
        "test_late_marker": "xskipped",
        "test_imperative": "xskipped",
        "test_raises": "passed",
        "test_backends": "skipped",
    }
    assert "skipped the test" in reports["test_one_skips_a_barrier"].longreprtext
    assert "runs only on gloo" in reports["test_backends"].longreprtext


def test_a_run_without_pytests_temporary_directories_is_refused(pytester, write):
    write("@pytest.mark.ranks(2)\ndef test_it(): pass")
    result = pytester.runpytest("-p", "no:tmpdir")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "leave out -p no:tmpdir" in result.stderr.str()


def test_fixtures_run_in_each_rank_and_scopes_hold(run, pytester):
    reports = run(
        """
        def note(text):
            with open("log", "a") as log: print(text, file=log)

        @pytest.fixture(scope="module")
        def mesh(world):
            note("up")
            yield world.mesh(a=2, b=1)
            dist.barrier()
            note("down")

        def test_plain(): assert not dist.is_initialized()

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("repeat", range(3))
        def test_shared(world, mesh, tmp_path, monkeypatch, capfd, caplog, repeat):
            import logging, random, numpy
            dist.barrier(mesh.get_group("a"))
            mine = [str(tmp_path), str(world.tmp_path), random.random(), numpy.random.rand()]
            mine.append(torch.rand(1).item())
            both = [None, None]
            dist.all_gather_object(both, mine)
            assert both[0][0] != both[1][0] and both[0][1:] == both[1][1:]
            assert mine[2] == random.Random(7).random() and not list(world.tmp_path.iterdir())
            dist.barrier()
            (world.tmp_path / "used").touch()
            assert (os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]) == (str(world.rank), "2")
            os.write(1, b"%d" % world.rank)
            assert capfd.readouterr().out == str(world.rank)
            logging.warning("rank %d", world.rank)
            assert caplog.messages == [f"rank {world.rank}"]

        def test_no_world(world): pass
    """,
        "--ranks-seed=7",
    )
    assert "mark the test with" in reports.pop("test_no_world").longreprtext
    assert set(outcomes(reports).values()) == {"passed"}
    assert (pytester.path / "log").read_text().split() == ["up", "up", "down", "down"]


def test_fixture_errors_keep_their_phase(run):
    reports = run("""
        pytestmark = pytest.mark.ranks(2)

        @pytest.fixture
        def before(world):
            assert world.rank == 0

        @pytest.fixture
        def after(world):
            yield
            assert world.rank == 0

        def test_before(before): dist.barrier()
        def test_after(after): dist.barrier()
    """)
    assert [(r.when, r.outcome) for r in reports.values()] == [
        ("setup", "failed"),
        ("teardown", "failed"),
    ]


def test_ranks_stay_warm_until_a_failure_or_isolate(run, pytester):
    run("""
        @pytest.fixture(autouse=True)
        def pid():
            with open("pids", "a") as log: print(os.getpid(), file=log)

        pytestmark = pytest.mark.ranks(1)
        def test_first(): pass
        @pytest.mark.ranks(1, isolate=True)
        def test_isolated(): pass
        def test_fails(): assert False
        def test_destroys(): dist.destroy_process_group()
        def test_last(): dist.barrier()
    """)
    first, isolated, fails, destroys, last = (pytester.path / "pids").read_text().split()
    assert first == fails and len({first, isolated, destroys, last}) == 4


def test_stale_meshes_never_reach_a_wrong_group(run):
    reports = run("""
        import functools
        from hyper_parallel.testing import current_world
        from torch.distributed.tensor import Shard, distribute_tensor
        pytestmark = pytest.mark.ranks(4)
        kept = []

        @pytest.mark.parametrize("before", [[], [[0, 3]], [[0, 1], [1, 2]], [], "twice", []])
        def test_sum(world, before):
            if before == "twice":
                before = world.mesh(a=2, b=2) and []
            kept.extend(map(dist.new_group, before))
            full = torch.arange(16.0 if kept and before == [] else 32.0).view(4, -1)
            tensor = distribute_tensor(full, world.mesh(a=2, b=2), [Shard(0), Shard(1)])
            assert torch.equal((tensor * 2).sum(0).full_tensor(), (full * 2).sum(0))

        @functools.cache
        def global_mesh():
            return current_world().mesh(x=1, y=2, z=2)

        @pytest.mark.parametrize("before", [[], [[0, 3], [1]]])
        def test_what_a_global_holds(world, before):
            kept.extend(map(dist.new_group, before))
            ones = torch.ones(1)
            dist.all_reduce(ones, group=global_mesh()["y", "z"]._flatten().get_group())
            assert ones == 4

        def test_destroyed_group():
            dist.destroy_process_group(group := dist.new_group())
            with pytest.raises(RuntimeError, match="has been destroyed"):
                group.allreduce([torch.ones(1)])

        def test_after_that(): dist.barrier(dist.new_group())
    """)
    assert [report.longreprtext for report in reports.values() if not report.passed] == []


def test_hypothesis_runs_in_step(run):
    reports = run("""
        from hypothesis import assume, given, settings, strategies as st
        pytestmark = pytest.mark.ranks(2)
        unseeded = settings(derandomize=False, max_examples=20)

        @unseeded
        @given(n=st.integers(0, 1000))
        def test_passes(world, n):
            dist.all_reduce(torch.ones(n))
            assume(n % 3 or world.rank)

        @unseeded
        @given(n=st.integers(0, 1000))
        def test_shrinks(world, n):
            dist.all_reduce(torch.ones(n))
            assert n < 50 or world.rank == 0

        @unseeded
        @given(n=st.integers(0, 1000))
        def test_strands(world, n):
            assert n < 50 or world.rank == 0
            dist.all_reduce(torch.ones(n))
    """)
    assert reports["test_passes"].passed
    assert reports["test_shrinks"].longreprtext.startswith("rank 1 failed")
    assert "n=50," in reports["test_shrinks"].longreprtext
    assert reports["test_strands"].longreprtext.startswith("rank 1 failed")


def test_selection_warnings_and_junit(pytester, write):
    write("""
        @pytest.mark.ranks(1, 2, 3)
        def test_size(world, record_property):
            record_property("size", world.size)
            warnings.warn("old", DeprecationWarning)
            assert world.size != 2

        @pytest.mark.ranks(2)
        @pytest.mark.filterwarnings("error")
        def test_warning(): warnings.warn("fatal")
    """)
    result = pytester.runpytest("--junitxml=out.xml", "-ojunit_family=xunit1")
    result.assert_outcomes(passed=2, failed=2, warnings=3)
    cases = ElementTree.parse(pytester.path / "out.xml").findall(".//testcase")
    assert [case.find(".//property").get("value") for case in cases[:3]] == ["1", "2", "3"]
    assert cases[1].find("failure").get("message").startswith("ranks 0-1: AssertionError")
    pytester.runpytest("--lf").assert_outcomes(failed=2)
    pytester.runpytest("-x").assert_outcomes(passed=1, failed=1)
    pytester.runpytest("-k", "ranks3").assert_outcomes(passed=1)
    pytester.runpytest("test_it.py::test_size[ranks1]").assert_outcomes(passed=1)


def test_exit_in_a_rank_ends_the_session(pytester, write):
    write("""
        pytestmark = pytest.mark.ranks(2)
        def test_exits(world):
            if world.rank: pytest.exit("enough", 7)
            dist.barrier()
        def test_never(): pass
    """)
    assert pytester.runpytest().ret == 7


@pytest.mark.parametrize(
    ("marker", "cause"),
    [
        ("", "at least one size"),
        ("0", "positive integer"),
        ("'4'", "not '4'"),
        ("100_000", "at most 4096"),
        ("2, isolated=True", "not 'isolated'"),
        ("2, expect='hang'", "one of deadlock"),
        ("2, timeout=-1", "positive number"),
        ("2, sanitize='yes'", "True or False"),
        ("2, backends=['mpi']", "not 'mpi'"),
    ],
)
def test_a_bad_marker_is_refused(run, marker, cause):
    report = run(f"@pytest.mark.ranks({marker})\ndef test_it(): pass")["test_it"]
    assert report.failed and cause in report.longreprtext


@pytest.mark.parametrize(
    "option",
    ["--ranks-backend=mpi", "--ranks-seed=x", "--ranks-timeout=0", "-oranks_target=tpu"],
)
def test_a_bad_option_is_refused(pytester, option):
    result = pytester.runpytest(option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "--ranks-" in result.stderr.str()


def test_ini_keys_and_report(run, pytester):
    pytester.makeini("[pytest]\nranks_target = gloo\nranks_timeout = 9.5\nranks_report = out")
    reports = run("""
        @pytest.mark.ranks(2)
        def test_it(world):
            assert world.options.timeout == 9.5
            dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.BOR)
    """)
    assert reports["test_it"].passed
    assert "test_it" in (pytester.path / "out" / "index.html").read_text()
