"""Which files are the project's source. The data has no say: it omits what was never imported."""

import glob
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from coverage import Coverage
from coverage.files import GlobMatcher, prep_patterns

from hyper_parallel.testing.gate.errors import CannotJudge

# At the top of a project, these are source only where coverage.py's `source` names them.
_BESIDE_THE_SOURCE = re.compile(
    r"benchmarks|build|dist|docs?|examples|test|(noxfile|setup|toxfile)\.py|\..*"
)
_TEST_NAME = re.compile(r"test_.*|.*_test|tests")
_TEST_DEFINITION = re.compile(rb"^\s*(?:async\s+)?def\s+test|^class\s.*Test", re.MULTILINE)


def is_test(path: Path, root: Path) -> bool:
    """Tests run nearly all their own lines, and would lift any change over the bar."""
    if path.name == "conftest.py" or "tests" in path.relative_to(root).parts:
        return True
    return bool(_TEST_NAME.fullmatch(path.stem) and _TEST_DEFINITION.search(path.read_bytes()))


def select_sources(files: Sequence[Path], project: Path, coverage: Coverage) -> list[Path]:
    """Follow coverage.py's `source`, `include` and `omit`. By default, the whole project."""
    config = coverage.config
    entries = [*(config.source or ()), *config.source_dirs]
    directories = [
        Path(match).resolve()
        for entry in entries
        for match in (entry, *glob.glob(entry, recursive=True))
        if Path(match).is_dir()
    ]
    packages = [*config.source_pkgs, *(entry for entry in entries if not Path(entry).is_dir())]
    includes = [config.report_include]
    if not (directories or packages):
        directories = [project]
        includes.append(config.run_include)

    chosen: set[Path] = set()
    for directory in directories:
        whole_project = project.is_relative_to(directory)
        chosen.update(
            path
            for path in files
            if path.is_relative_to(directory) and not (whole_project and _is_beside(path, project))
        )
    for package in packages:
        chosen.update(_files_of_package(package, files, project))
    for patterns in filter(None, includes):
        chosen = _matching(chosen, patterns)
    chosen -= _matching(chosen, [*config.run_omit, *(config.report_omit or ())])
    if not chosen:
        raise CannotJudge(
            f"found no Python source in {', '.join(entries + config.source_pkgs) or project}.",
            "Run the gate at the project's root, and check coverage.py's source, include and omit.",
        )
    return sorted(chosen)


def import_root(path: Path, module_path: str) -> Path | None:
    """The directory from which `path` imports as `module_path` (`pkg/a.py`, or just `pkg`)."""
    prefix, found, _ = f"{path.as_posix()}/".rpartition(f"/{module_path}/")
    while found and Path(prefix, "__init__.py").exists():
        prefix, found, _ = f"{prefix}/".rpartition(f"/{module_path}/")
    return Path(prefix) if found else None


def _files_of_package(package: str, files: Sequence[Path], project: Path) -> list[Path]:
    folder = package.replace(".", "/")
    found = [
        path
        for path in files
        if (root := import_root(path, folder) or import_root(path, f"{folder}.py"))
        and not _is_beside(root, project)
    ]
    # Another project in the same repository may have a package of the same name.
    return [path for path in found if path.is_relative_to(project)] or found


def _is_beside(path: Path, project: Path) -> bool:
    if project not in path.parents:
        return False
    top = path.relative_to(project).parts[0]
    return bool(_BESIDE_THE_SOURCE.fullmatch(top)) or (project / top / "pyvenv.cfg").exists()


def _matching(paths: Iterable[Path], patterns: list[str]) -> set[Path]:
    matcher = GlobMatcher(prep_patterns(patterns), "gate")
    return {path for path in paths if patterns and matcher.match(str(path))}
