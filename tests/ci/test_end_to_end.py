"""The real commands in a new project: tests on ranks under xdist and coverage, then the gate."""

import json
import os
import subprocess
import sys
from pathlib import Path

from hyper_parallel.cli import main
from tests.testing.gate.helpers import SOURCE_CONFIG, Project

ROOT = Path(__file__).parents[2]
GATE = "from hyper_parallel.cli import main; raise SystemExit(main(['gate', '--fail-under=90']))"


def test_a_line_that_one_rank_ran_counts_and_is_named(tmp_path):
    def python(*arguments):
        ours = ("COVERAGE_", "PYTEST_")
        environment = {name: text for name, text in os.environ.items() if not name.startswith(ours)}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    project = Project(tmp_path)
    project.git("init", "--template=")
    project.write("pyproject.toml", SOURCE_CONFIG + 'patch = ["subprocess"]\n')
    project.merge()
    project.write(
        "pkg/roles.py",
        """\
        def role(rank):
            if rank == 2:
                return "odd"
            if rank == 7:
                return "absent"
            return "usual"
        """,
    )
    project.write(
        "test_roles.py",
        """\
        import pytest
        from pkg.roles import role

        @pytest.mark.ranks(3)
        def test_role(world):
            assert role(world.rank) == "usual"
        """,
    )
    tests = python("-m", "coverage", "run", "-m", "pytest", "-n1", "--ranks-report=report")
    assert "'odd' == 'usual'" in tests.stdout, tests.stdout + tests.stderr
    assert "test_roles.py::test_role" in (tmp_path / "report/index.html").read_text("utf-8")

    gate = python("-c", GATE)
    assert gate.returncode == 1, gate.stdout + gate.stderr
    assert "pkg/roles.py (83.3%): missing lines 5" in gate.stdout
    document = json.loads((tmp_path / "coverage_reports/diff-cover.json").read_bytes())
    ranks = document["src_stats"]["pkg/roles.py"]["ranks"]
    assert (ranks["2"], ranks["3"], ranks["6"]) == ([0, 1, 2], [2], [0, 1])


def test_the_demos_bug_is_caught_and_marked_in_its_report(tmp_path, capfd):
    script = str(ROOT / "examples/deadlock.py")
    assert main(["run", "-n", "4", "--report", str(tmp_path), script]) == 1
    assert "deadlock: " in capfd.readouterr().err
    [page] = tmp_path.glob("ranks-*.html")
    [marked] = [row for row in page.read_text("utf-8").splitlines() if 'class="missing"' in row]
    assert "never completed" in marked and "in log_loss" in marked
