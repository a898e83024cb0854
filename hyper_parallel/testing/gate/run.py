"""The gate, from the checkout and its coverage data to the verdict and the reports."""

from pathlib import Path
from typing import Any

from coverage import Coverage, CoverageException
from coverage.exceptions import ConfigError, NotPython

from hyper_parallel.testing.gate.data import combine, fresh_data_files
from hyper_parallel.testing.gate.errors import CannotJudge
from hyper_parallel.testing.gate.git import Repository
from hyper_parallel.testing.gate.measure import ParsingOnce, add_scores, measure_file
from hyper_parallel.testing.gate.reports import remove_reports, write_reports
from hyper_parallel.testing.gate.settings import Settings, load_settings
from hyper_parallel.testing.gate.sources import is_test, select_sources
from hyper_parallel.testing.gate.verdict import Verdict
from hyper_parallel.testing.pages import render


def run_gate(**options: Any) -> bool:
    """Judge the project in the current directory, print the verdict, and say whether it passed."""
    project = Path.cwd().resolve()
    try:
        settings = load_settings(project, **options)
        output = Path(settings.output)
        remove_reports(output)
        coverage = ParsingOnce()
        verdict, sources = _judge(project, settings, coverage)
        write_reports(output, verdict, coverage, sources)
    except (CoverageException, ConfigError) as error:
        raise CannotJudge(str(error), "Check coverage.py's configuration.") from error
    except OSError as error:
        raise CannotJudge(
            str(error), "The gate needs git, and must read the project and write to --output."
        ) from error
    print(render("diff-cover.txt", verdict=verdict, page=output / "diff-cover.html"), end="")
    return not verdict.failures


def _judge(project: Path, settings: Settings, coverage: Coverage) -> tuple[Verdict, list[str]]:
    repository = Repository(project)
    base, fork = repository.find_base(settings.compare_branch)
    files = repository.python_files()
    tests = {path for path in files if is_test(path, repository.root)}
    code = [path for path in files if path not in tests]
    sources = select_sources(code, project, coverage)
    changes = repository.changed_lines(fork, set(code))

    data_files, stale = fresh_data_files(Coverage().config.data_file, sources, tests)
    combine(coverage, data_files, files, sources)
    if settings.branch and not coverage.get_data().has_arcs():
        raise CannotJudge(
            "branch = true, but the data holds no branches.",
            "Set branch = true in [tool.coverage.run] too, and run the tests again.",
        )

    notes = []
    if stale:
        notes.append(f"Data files left out, as older than the last edit: {stale}.")
    if others := sorted(map(repository.name, changes.keys() - sources)):
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        notes.append(f"Changed, but not the project's source: {', '.join(others[:5])}{more}.")
    results = {}
    for path in sources:
        name = repository.name(path)
        try:
            results[str(path)] = measure_file(
                coverage, path, name, changes.get(path), settings.branch
            )
        except (NotPython, SyntaxError, UnicodeError) as error:
            if path in changes:
                raise CannotJudge(
                    f"cannot parse {name}: {error}.", "Mend it, or add it to coverage.py's omit."
                ) from error
            notes.append(f"Left out of the total, as it does not parse: {name}.")
    changed_files = [file for _, file in results.values() if file]
    if excluded := sum(len(file.excluded) for file in changed_files):
        notes.append(f"Changed lines that coverage.py was told to exclude: {excluded}.")
    total = add_scores(score for score, _ in results.values())
    return Verdict(settings, base, changed_files, total, notes), list(results)
