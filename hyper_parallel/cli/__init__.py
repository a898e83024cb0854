"""The `hyper-parallel` command."""

import argparse
from collections.abc import Sequence

from hyper_parallel.cli import gate, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hyper-parallel")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {"run": run, "gate": gate}.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    arguments = parser.parse_args(argv)
    return arguments.execute(arguments)
