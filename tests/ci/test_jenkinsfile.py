"""Execute the Jenkinsfile in Groovy, with its steps recorded."""

import configparser
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.testing.gate.helpers import Project

ROOT = Path(__file__).parents[2]
ODD_BRANCH = "release/$(id)`id`;'\"&é"
BUILDS = {
    "change": {"env": {"BRANCH_NAME": "PR-7", "CHANGE_TARGET": ODD_BRANCH}},
    "branch": {"env": {"BRANCH_NAME": "topic"}},
    "main": {"env": {"BRANCH_NAME": "main"}},
    "first of main": {"env": {"BRANCH_NAME": "main"}, "checkout": {}},
    "failing gate": {"env": {"BRANCH_NAME": "topic"}, "failing": "tox -e dist"},
    "failing gpu": {"env": {"BRANCH_NAME": "topic"}, "failing": "tox -e gpu"},
    "no npu": {"env": {"BRANCH_NAME": "topic"}, "params": {"NPU": False}},
}

pytestmark = pytest.mark.skipif(
    not (shutil.which("groovy") and shutil.which("java")), reason="groovy or java is not on PATH"
)


@pytest.fixture(scope="module")
def builds():
    checkout = {"checkout": {"GIT_PREVIOUS_SUCCESSFUL_COMMIT": "abc123"}}
    described = json.dumps({name: checkout | build for name, build in BUILDS.items()})
    done = subprocess.run(
        [
            "groovy",
            Path(__file__).with_name("record_steps.groovy"),
            ROOT / "ci/Jenkinsfile",
            described,
        ],
        env=os.environ | {"JAVA_HOME": str(Path(shutil.which("java")).resolve().parents[1])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def steps(build, kind):
    return [step for step in build["steps"] if step["step"] == kind]


def tox_runs(build):
    prefix = "tox -e "
    runs = (step for step in steps(build, "sh") if step["arguments"].startswith(prefix))
    return {step["arguments"].removeprefix(prefix): step for step in runs}


def test_stages_call_tox_in_order_on_their_agents_with_timeouts(builds):
    runs = tox_runs(builds["change"])
    assert [(name, run["agent"], run.get("parallel")) for name, run in runs.items()] == [
        ("lint", "linux", None),
        ("dist", "linux", None),
        ("gloo", "linux", None),
        ("gpu", "gpu", True),
        ("npu", "npu", True),
    ]
    assert all(run["minutes"] for run in runs.values()) and not builds["change"]["failed"]
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    assert {f"testenv:{name}" for name in runs} <= set(tox.sections())


def test_the_base_of_each_kind_of_build(builds):
    bases = {name: tox_runs(builds[name])["dist"]["env"]["GATE_BASE"] for name in list(BUILDS)[:4]}
    assert bases == {
        "change": f"origin/{ODD_BRANCH}",
        "branch": "origin/main",
        "main": "abc123",
        "first of main": "origin/main",
    }


def test_a_failing_gate_publishes_everything_and_stops_the_build(builds):
    build = builds["failing gate"]
    assert build["failed"] and list(tox_runs(build)) == ["lint", "dist"]
    [junit], [coverage] = steps(build, "junit"), steps(build, "recordCoverage")
    assert junit["arguments"]["testResults"] == "coverage_reports/junit-dist.xml"
    assert coverage["arguments"]["enabledForFailure"]
    pages = [
        "{reportDir}/{reportFiles}".format(**s["arguments"]) for s in steps(build, "publishHTML")
    ]
    assert pages == ["coverage_reports/ranks-dist/index.html", "coverage_reports/diff-cover.html"]


def test_one_accelerator_does_not_stop_the_other(builds):
    build = builds["failing gpu"]
    assert build["failed"]
    assert [step["stage"] for step in steps(build, "junit")][-2:] == ["GPU", "NPU"]


def test_a_stage_that_is_off_waits_for_no_agent(builds):
    assert [step["arguments"] for step in steps(builds["no npu"], "agent")] == ["linux", "gpu"]


@pytest.mark.parametrize("depth", [["--depth=1"], []], ids=["shallow", "whole"])
def test_the_fetch_brings_the_merge_base_whatever_the_targets_name(builds, tmp_path, depth):
    server, workspace = Project(tmp_path), Project(tmp_path / "workspace")
    server.git("init", f"--initial-branch={ODD_BRANCH}", "--template=")
    server.commit()
    fork = server.git("rev-parse", "HEAD")
    server.commit()
    server.git("checkout", "-b", "topic", fork)
    server.write("change.txt", "A change.\n")
    server.commit()
    server.git("clone", "--single-branch", *depth, tmp_path.as_uri(), "workspace")

    [fetch] = [step for step in steps(builds["change"], "sh") if "tox" not in step["arguments"]]
    assert ODD_BRANCH not in fetch["arguments"]
    environment = os.environ | fetch["env"]
    subprocess.run(fetch["arguments"], shell=True, cwd=workspace.root, env=environment, check=True)
    assert workspace.git("merge-base", environment["GATE_BASE"], "HEAD") == fork
