"""Run an unchanged torchrun script on the fake backend."""

import argparse
import sys
from pathlib import Path

from hyper_parallel.testing.findings import RankFailure
from hyper_parallel.testing.options import TARGETS, Options, check_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", dest="size", type=int, required=True, metavar="N", help="the number of ranks")
    add("--sanitize", action="store_true", help="watch every tensor operation")
    add("--report", type=Path, metavar="DIR", help="write the HTML report here")
    add("--target", choices=TARGETS, default=Options.target, help="whose rules to enforce")
    add("--device", help="cuda or npu runs all ranks on one accelerator")
    add("--seed", type=int, default=Options.seed)
    add("--timeout", type=float, default=Options.timeout, metavar="SECONDS")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def execute(arguments: argparse.Namespace) -> int:
    names = ("sanitize", "report", "target", "device", "seed", "timeout")
    try:
        check_size(arguments.size)
        options = Options(**{name: getattr(arguments, name) for name in names})
        if not Path(arguments.script).is_file():
            raise ValueError(f"there is no script at {arguments.script}")
    except ValueError as error:
        return _refuse(error)

    from hyper_parallel.testing.ranks.api import run_function
    from hyper_parallel.testing.ranks.devices import TooFewDevices
    from hyper_parallel.testing.ranks.script import run_script

    script, status = (arguments.script, arguments.arguments), 0
    try:
        run_function(run_script, script, arguments.script, arguments.size, options, own_group=True)
    except RankFailure as failure:
        print(failure, file=sys.stderr)
        status = 1
    except (MemoryError, OSError, TooFewDevices) as error:
        return _refuse(error)
    except KeyboardInterrupt:
        return 130
    if options.report:
        print(f"Report: {Path(options.report, 'index.html').resolve()}", file=sys.stderr)
    return status


def _refuse(error: Exception) -> int:
    print(f"hyper-parallel run: {error}", file=sys.stderr)
    return 2
