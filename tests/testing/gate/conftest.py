import os
import shutil

import coverage.files
import pytest

from tests.testing.gate.helpers import OLD, SOURCE_CONFIG, Project


@pytest.fixture(scope="session")
def first_commit(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("first"))
    project.git("init", "--initial-branch=main", "--template=")
    project.write(".gitignore", ".coverage*\ncoverage_reports/\n__pycache__/\n")
    project.write("pyproject.toml", SOURCE_CONFIG)
    project.write("pkg/__init__.py", "")
    project.write("pkg/old.py", OLD)
    project.merge()
    return project.root


@pytest.fixture
def project(first_commit, tmp_path, monkeypatch):
    """The current directory: a repository in which HEAD is origin/main."""
    for name in [name for name in os.environ if name.startswith(("COVERAGE_", "GIT_"))]:
        monkeypatch.delenv(name)
    # Making a Coverage tells the one that measures an xdist worker not to save. So hide that one.
    monkeypatch.delattr(coverage.process_startup, "coverage", raising=False)
    monkeypatch.chdir(shutil.copytree(first_commit, tmp_path / "a project"))
    yield Project(tmp_path / "a project")
    monkeypatch.undo()
    coverage.files.set_relative_directory()  # a global, which the suite's own measurement shares
