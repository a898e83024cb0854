"""Which data is believed."""

import shutil

import pytest

from tests.testing.gate.helpers import SOURCE_CONFIG, THREE_OF_FOUR, backdate

BY_RANK = "if rank == 2:\n    a = 1\nelse:\n    a = 2\n"
INSTALLED = "env/lib/python3/site-packages/pkg/new.py"


def test_ranks_are_combined_and_named(project):
    project.write("pkg/new.py", BY_RANK)
    project.measure("pkg/old.py")
    for rank in range(3):
        context = f"linux|rank {rank}" if rank else "rank 0"
        project.measure("pkg/new.py", variables={"rank": rank}, data_suffix=True, context=context)
    project.write(".coverage.killed", "")
    before = {path: path.read_bytes() for path in project.root.glob(".coverage*")}
    outcome = project.gate("--fail-under=100")
    assert outcome.code == 0 and "Total:  100%" in outcome.text
    ranks = outcome.document["src_stats"]["pkg/new.py"]["ranks"]
    assert ranks == {"1": [0, 1, 2], "2": [2], "4": [0, 1]}
    assert {path: path.read_bytes() for path in project.root.glob(".coverage*")} == before


def test_no_data_even_after_a_pass(project):
    data = project.measure("pkg/old.py")
    assert project.gate().code == 0
    data.unlink()
    outcome = project.gate()
    assert (outcome.code, outcome.document) == (2, None)
    assert "no coverage data" in outcome.text and "coverage run -m pytest" in outcome.text


def test_data_older_than_the_source(project):
    backdate(project.measure("pkg/old.py", data_suffix=True))
    project.write("pkg/old.py", "x = 1\n")
    for _ in range(2):
        outcome = project.gate()
        assert outcome.code == 2
        assert "older than the source: pkg/old.py" in outcome.text


def test_leftovers_of_an_earlier_run_earn_nothing(project):
    project.write("pkg/new.py", "a = 1\n" * 4)
    backdate(project.measure("pkg/new.py", data_suffix=True))
    project.write("pkg/new.py", THREE_OF_FOUR)
    project.measure("pkg/new.py", data_suffix=True)
    outcome = project.gate()
    assert (outcome.code, outcome.missing) == (1, {"pkg/new.py": [4]})
    assert "older than the last edit: 1." in outcome.text


def test_a_run_after_a_tests_edit_supersedes_the_one_before(project):
    project.write("pkg/new.py", BY_RANK)
    for path in project.root.glob("pkg/*.py"):
        backdate(path)
    for rank in (0, 2):
        backdate(project.measure("pkg/new.py", variables={"rank": rank}, data_suffix=True))
    project.write("tests/test_new.py", "# No longer on rank 2.\n")
    assert project.gate().missing == {"pkg/new.py": []}
    project.measure("pkg/new.py", variables={"rank": 0}, data_suffix=True)
    assert project.gate().missing == {"pkg/new.py": [2]}


def test_tests_that_import_no_source_at_all_cover_nothing(project):
    project.write("pkg/new.py", "a = 1\n")
    project.write("tests/test_nothing.py", "a = 1\n")
    project.measure("tests/test_nothing.py")
    outcome = project.gate()
    assert (outcome.code, outcome.missing) == (1, {"pkg/new.py": [1]})


def test_damaged_data(project):
    project.measure("pkg/old.py")
    project.write(".coverage.torn", "This is no database, though it is long enough for one." * 9)
    outcome = project.gate()
    assert outcome.code == 2 and "cannot use .coverage.torn" in outcome.text


@pytest.mark.parametrize("kept", [True, False])
def test_site_packages_are_mapped_back(project, kept):
    project.write("pkg/new.py", THREE_OF_FOUR)
    project.write(INSTALLED, THREE_OF_FOUR)
    project.write("pkg/six.py", "a = 1\n")
    project.write("env/lib/python3/site-packages/six.py", "a = 1\n")
    project.measure(INSTALLED, "env/lib/python3/site-packages/six.py", config_file=False)
    if not kept:
        shutil.rmtree("env")
    assert project.gate().missing == {"pkg/new.py": [4], "pkg/six.py": [1]}
    xml = (project.root / "coverage_reports/coverage.xml").read_text()
    assert 'filename="pkg/new.py"' in xml and "site-packages" not in xml


def test_an_outdated_installation(project):
    project.write("pkg/new.py", THREE_OF_FOUR)
    project.write(INSTALLED, "a = 1\n" * 4)
    project.measure(INSTALLED, config_file=False)
    outcome = project.gate()
    assert outcome.code == 2 and "differs from pkg/new.py" in outcome.text


def test_data_from_another_checkout_needs_paths(project, tmp_path):
    project.write("pkg/new.py", THREE_OF_FOUR)
    elsewhere = shutil.copytree("pkg", tmp_path / "agent/pkg")
    project.measure(elsewhere / "new.py", config_file=False, source=[str(elsewhere)])
    outcome = project.gate()
    assert outcome.code == 2 and "[paths]" in outcome.text
    project.configure("", SOURCE_CONFIG + '[tool.coverage.paths]\nsource = ["pkg", "*/agent/pkg"]')
    assert project.gate().missing == {"pkg/new.py": [4]}


def test_relative_names_and_another_data_file(project):
    project.configure("", SOURCE_CONFIG + 'relative_files = true\ndata_file = "out/data"')
    project.write("pkg/new.py", THREE_OF_FOUR)
    project.measure("pkg/new.py", data_suffix=True)
    assert project.gate().missing == {"pkg/new.py": [4]}
