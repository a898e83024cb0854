"""Fail unless the tests ran enough of the lines that this change touches."""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Reads the coverage data in the current directory, and [tool.hyper-parallel.gate] in "
        "pyproject.toml. Exit 0: passed. Exit 1: below the bar. Exit 2: cannot judge."
    )
    parser.add_argument(
        "--compare-branch",
        metavar="REF",
        help="the change's base (default: origin/main, else origin/master)",
    )
    parser.add_argument(
        "--fail-under",
        metavar="PCT",
        type=float,
        help="the least percentage of changed statements that must have run (default: 80)",
    )
    parser.add_argument(
        "--output", metavar="DIR", help="where the reports go (default: coverage_reports)"
    )


def execute(arguments: argparse.Namespace) -> int:
    # Imported late, so that the other commands do not pay for coverage.py and Jinja.
    from hyper_parallel.testing.gate.errors import CannotJudge
    from hyper_parallel.testing.gate.run import run_gate

    try:
        passed = run_gate(
            compare_branch=arguments.compare_branch,
            fail_under=arguments.fail_under,
            output=arguments.output,
        )
    except CannotJudge as error:
        print(f"hyper-parallel gate: cannot judge: {error}", file=sys.stderr)
        return 2
    return 0 if passed else 1
