"""The gate, beside the coverage.py and diff-cover commands that write the same reports."""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from coverage import CoverageData

from benchmarks.measure import Row

FUNCTION = "def f{0}(x):\n    if x > {0}:\n        return x - {0}\n    return x\n\n"
GATE = "-c 'from hyper_parallel.cli import main; raise SystemExit(main())' gate --fail-under=0"
PEER = (
    "-m coverage combine -q",
    "-m coverage xml -q -o peer/coverage.xml",
    "-m coverage html -q -d peer/html --show-contexts",
    "-m diff_cover.diff_cover_tool peer/coverage.xml --include-untracked"
    " --format html:peer/diff.html,markdown:peer/diff.md,json:peer/diff.json",
)


def run(root, *commands):
    start = time.perf_counter()
    for command in commands:
        words = shlex.split(command)
        subprocess.run(words, cwd=root, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def make_project(root, files, ranks):
    """Files of 200 lines, of which one in five is new, and one data file for each rank."""
    paths = [root / f"module_{number}.py" for number in range(files)]
    for path in paths:
        path.write_text("".join(FUNCTION.format(number) for number in range(40)))
    run(
        root,
        "git init -q --initial-branch=main",
        shlex.join(["git", "add", *map(str, paths[files // 5 :])]),
        "git -c user.name=Bench -c user.email=bench@example.invalid commit -qm Start",
        "git update-ref refs/remotes/origin/main HEAD",
    )
    ran = [line for line in range(1, 200) if line % 25 != 3 and line % 5]
    for rank in range(ranks):
        data = CoverageData(str(root / f".coverage.{rank}"))
        data.set_context(f"rank {rank}")
        data.add_lines({str(path): ran for path in paths})


def rows():
    python = shlex.quote(sys.executable)
    for files, ranks in ((5, 4), (100, 64)):
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch).resolve()
            make_project(root, files, ranks)
            ours = run(root, f"{python} {GATE}")
            peer = run(root, *(f"{python} {command}" for command in PEER))
        name = f"gate, {files * 200:,} lines, {ranks} data files"
        yield Row(name, ours, peer, "s", "coverage and diff-cover commands")
