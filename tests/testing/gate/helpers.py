"""A throwaway git project, with real coverage data."""

import argparse
import contextlib
import io
import json
import os
import runpy
import subprocess
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import coverage

from hyper_parallel.cli import gate

SOURCE_CONFIG = '[tool.coverage.run]\nsource = ["pkg"]\n'
OLD = "def used():\n    return 1\n\n\nused()\n"
# Four statements, of which the last never runs.
THREE_OF_FOUR = "a = 1\nb = 2\nif a > b:\n    c = 3\n"


def git(directory, *arguments):
    identity = ["-c", "user.name=Tester", "-c", "user.email=tester@example.invalid"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
    done = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True)
    return done.stdout.strip()


class Outcome(NamedTuple):
    code: int
    text: str
    document: dict | None

    @property
    def missing(self):
        return {name: row["violation_lines"] for name, row in self.document["src_stats"].items()}


class Project:
    def __init__(self, root):
        self.root = root

    def git(self, *arguments):
        return git(self.root, *arguments)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    def configure(self, gate_table, coverage_table=SOURCE_CONFIG):
        self.write(
            "pyproject.toml", f"{coverage_table}\n[tool.hyper-parallel.gate]\n{gate_table}\n"
        )

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message", "Work")

    def merge(self):
        """Make all that is here part of the base."""
        self.commit()
        self.git("update-ref", "refs/remotes/origin/main", "HEAD")

    def measure(self, *scripts, variables=None, **options):
        """Run scripts under coverage.py, and return the data file."""
        measurement = coverage.Coverage(**options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with measurement.collect():
                for script in scripts:
                    runpy.run_path(str(self.root / script), variables)
            measurement.save()
        return Path(measurement.get_data().data_filename())

    def gate(self, *argv):
        parser = argparse.ArgumentParser()
        gate.add_arguments(parser)
        text = io.StringIO()
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
            code = gate.execute(parser.parse_args(argv))
        path = Path("coverage_reports/diff-cover.json")
        document = json.loads(path.read_bytes()) if path.exists() else None
        return Outcome(code, text.getvalue(), document)


def backdate(path):
    """Time stamps are coarse, so a test cannot count on the next write being later."""
    earlier = path.stat().st_mtime - 60
    os.utime(path, (earlier, earlier))
