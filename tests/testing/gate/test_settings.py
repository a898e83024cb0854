"""The bars, and how they are set."""

import pytest

from tests.testing.gate.helpers import SOURCE_CONFIG, THREE_OF_FOUR


def test_the_option_beats_the_table_and_the_table_the_default(project):
    project.write("pkg/new.py", THREE_OF_FOUR)
    project.measure("pkg/new.py")
    assert "is 75%, below fail-under = 80" in project.gate().text
    project.configure("fail_under = 75")
    assert project.gate().code == 0
    assert project.gate("--fail-under=75.01").code == 1


def test_a_near_miss_is_not_rounded_up(project):
    project.write("pkg/new.py", "a = 1\nif not a:\n    b = 2\n")
    project.measure("pkg/new.py")
    assert "is 66.6%, below fail-under = 66.7" in project.gate("--fail-under=66.7").text


def test_file_floor(project):
    project.configure("file-fail-under = 76")
    project.write("pkg/small.py", THREE_OF_FOUR)
    project.write("pkg/large.py", "a = 1\n" * 30)
    project.measure("pkg/small.py", "pkg/large.py")
    outcome = project.gate()
    assert outcome.code == 1
    assert outcome.document["failures"] == [
        "diff coverage of pkg/small.py is 75%, below file-fail-under = 76"
    ]


def test_total_floor_holds_with_no_change(project):
    project.configure("total-fail-under = 90")
    project.write("pkg/idle.py", "a = 1\n")
    project.merge()
    project.measure("pkg/old.py", config_file=False)
    outcome = project.gate()
    assert outcome.code == 1
    assert outcome.document["failures"] == ["total coverage is 75%, below total-fail-under = 90"]


def test_branches(project):
    project.write("pkg/new.py", "a = 1\nif a:\n    b = 2\nc = 3\n")
    project.measure("pkg/new.py", "pkg/old.py", branch=True)
    assert project.gate().code == 0
    project.configure("branch = true")
    outcome = project.gate()
    assert (outcome.code, outcome.missing) == (1, {"pkg/new.py": [2]})
    assert "Total:  88.8%" in outcome.text  # seven statements, and one of two branches
    project.measure("pkg/new.py")
    outcome = project.gate()
    assert outcome.code == 2 and "holds no branches" in outcome.text


def test_excluded_lines_are_pointed_out(project):
    project.write("pkg/new.py", THREE_OF_FOUR.replace("3", "3  # pragma: no cover"))
    project.measure("pkg/new.py")
    outcome = project.gate()
    assert outcome.code == 0 and "told to exclude: 1." in outcome.text


def test_base_and_output_from_the_table(project):
    project.configure('compare-branch = "main"\noutput = "out/gate"')
    project.measure("pkg/old.py")
    assert "of main...HEAD" in project.gate().text
    written = {path.name for path in (project.root / "out/gate").iterdir()}
    assert written >= {
        "coverage.xml",
        "html",
        "diff-cover.html",
        "diff-cover.md",
        "diff-cover.json",
    }


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("fail-undr = 90", "fail-undr in [tool.hyper-parallel.gate] is not a setting"),
        ('fail-under = "90%"', "a number from 0 to 100"),
        ("fail-under = true", "a number from 0 to 100"),
        ("total-fail-under = nan", "a number from 0 to 100"),
        ("fail-under = 1\nfail_under = 2", "twice"),
        ('branch = "main"', "true or false"),
        ('output = ""', "not empty"),
        ("fail-under = 90,5", "not valid TOML"),
        ('output = "pkg/old.py"', "Not a directory"),
    ],
)
def test_bad_settings(project, table, cause):
    project.configure(table)
    outcome = project.gate()
    assert outcome.code == 2 and cause in outcome.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[tool.hyper-parallel]\ngate = 90", "not a table"), (SOURCE_CONFIG + "branch = 3", "branch")],
)
def test_bad_tables(project, text, cause):
    project.write("pyproject.toml", text)
    outcome = project.gate()
    assert outcome.code == 2 and cause in outcome.text


def test_bad_option(project):
    outcome = project.gate("--fail-under=900")
    assert outcome.code == 2 and "--fail-under is 900" in outcome.text
