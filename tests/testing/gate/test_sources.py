"""Which files are judged."""

import pytest

from tests.testing.gate.helpers import OLD, SOURCE_CONFIG, THREE_OF_FOUR

RUN = "[tool.coverage.run]\n"


@pytest.mark.parametrize(
    "config",
    [
        "",
        SOURCE_CONFIG,
        RUN + 'source_pkgs = ["pkg"]',
        RUN + 'source = ["."]',
        RUN + 'include = ["pkg/*"]',
    ],
)
def test_a_file_that_was_never_imported_is_uncovered(project, config):
    project.write("pyproject.toml", config)
    project.write("pkg/no_init/new.py", "a = 1\nb = 2\n")
    project.measure("pkg/old.py", config_file=False)
    outcome = project.gate()
    assert (outcome.code, outcome.missing) == (1, {"pkg/no_init/new.py": [1, 2]})


def test_tests_do_not_lift_the_score(project):
    project.write("pyproject.toml", "")
    tests = ["tests/helpers.py", "pkg/tests/data.py", "pkg/test_new.py", "conftest.py"]
    for name in tests:
        project.write(name, "def test_it():\n    pass\n" + "a = 1\n" * 50)
    project.write("pkg/test_support.py", THREE_OF_FOUR)
    project.measure(*tests, "pkg/test_support.py")
    outcome = project.gate()
    assert (outcome.code, outcome.missing) == (1, {"pkg/test_support.py": [4]})


def test_by_default_everything_but_the_usual_neighbours_is_source(project):
    project.write("pyproject.toml", "")
    project.write("env/pyvenv.cfg", "")
    for name in (
        "setup.py",
        "build/lib/pkg/old.py",
        "env/bin/activate.py",
        ".hooks/x.py",
        "fresh/x.py",
    ):
        project.write(name, "a = 1\n")
    project.measure("pkg/old.py")
    assert project.gate().missing == {"fresh/x.py": [1]}


def test_source_and_omit_are_honoured(project):
    config = 'source = ["pkg", "examples"]\nomit = ["*/made.py"]\n'
    project.write("pyproject.toml", RUN + config + '[tool.coverage.report]\nomit = ["pkg/v/*"]')
    for name in ("pkg/made.py", "pkg/v/x.py", "scripts/x.py", "examples/x.py"):
        project.write(name, "a = 1\n")
    project.measure("pkg/old.py")
    assert project.gate().missing == {"examples/x.py": [1]}


def test_packages_and_modules_are_found_under_src(project):
    project.write("pyproject.toml", RUN + 'source = ["lib", "single"]')
    wanted = ["src/lib/__init__.py", "src/lib/lib/x.py", "src/single.py"]
    for name in (*wanted, "build/lib/x.py", "build/x/lib/y.py", "pkg/lib/x.py"):
        project.write(name, "a = 1\n")
    project.git("rm", "-r", "--cached", "pkg")
    project.measure("pkg/old.py", config_file=False)
    assert sorted(project.gate().missing) == wanted


def test_a_project_in_a_subdirectory(project, monkeypatch):
    project.write("service/pyproject.toml", RUN + 'source_pkgs = ["pkg"]')
    project.write("service/pkg/new.py", THREE_OF_FOUR)
    project.write("pkg/old.py", OLD + "elsewhere = 1\n")
    monkeypatch.chdir("service")
    project.measure("service/pkg/new.py", config_file=False)
    assert project.gate().missing == {"service/pkg/new.py": [4]}


def test_a_source_setting_that_matches_nothing(project):
    project.measure("pkg/old.py")
    project.write("pyproject.toml", RUN + 'source = ["pgk"]')
    outcome = project.gate()
    assert outcome.code == 2 and "no Python source in pgk" in outcome.text


def test_broken_source_stops_the_gate_only_if_it_changed(project):
    project.write("pkg/broken.py", "def (:\n")
    project.measure("pkg/old.py")
    outcome = project.gate()
    assert outcome.code == 2 and "cannot parse pkg/broken.py" in outcome.text
    project.merge()
    outcome = project.gate()
    assert outcome.code == 0 and "does not parse: pkg/broken.py" in outcome.text
