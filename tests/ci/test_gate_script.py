"""The base that `tox -e dist` hands to the gate."""

import os
import subprocess
from pathlib import Path

from tests.testing.gate.helpers import Project

SCRIPT = Path(__file__).parents[2] / "ci/gate.sh"


def test_the_best_base_is_chosen_and_the_gates_status_kept(tmp_path):
    project = Project(tmp_path)
    project.write("bin/hyper-parallel", '#!/bin/sh\nprintf %s "$2"\nexit 2\n').chmod(0o755)

    def base(given="", directory=tmp_path):
        path = f"{tmp_path}/bin:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "GATE_BASE": given}
        done = subprocess.run(["sh", SCRIPT], cwd=directory, env=environment, capture_output=True)
        assert done.returncode == 2
        return done.stdout.decode().removeprefix("--compare-branch=")

    project.git("init", "--initial-branch=topic", "--template=")
    project.commit()
    first = project.git("rev-parse", "HEAD")
    project.commit()
    project.git("clone", "--depth=1", tmp_path.as_uri(), "shallow")
    assert base(directory=tmp_path / "shallow") == "origin/main"  # for the gate to refuse
    project.git("checkout", "--detach")
    assert base() == first
    project.git("branch", "main")
    assert base() == "main"
    project.git("update-ref", "refs/remotes/origin/master", first)
    assert base() == "origin/master"
    assert base("no such $(ref)") == "no such $(ref)"
