"""Run `rows()` of each `bench_NAME.py` in an interpreter of its own, and print one table."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measure import collect_rows

NAMES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)


def figure(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def format_row(name, row):
    ratio = f"{row.ratio:.2f}x" if row.ours else "none left"
    verdict = "" if row.target is None else f"{row.target:.3g}x".replace("infx", "none left")
    if row.target is not None and row.ratio < row.target:
        verdict += " MISSED"
    return (
        f"| {name} | {row.name} | {figure(row.ours)} {row.unit} "
        f"| {figure(row.peer)} {row.unit} ({row.peer_name}) | {ratio} | {verdict} |"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    # The peers warn of much, in every rank.
    os.environ.update(PYTHONWARNINGS="ignore", TORCH_LOGS="-all")
    lines = ["| Area | Measure | Ours | Peer | Peer / ours | Target |", "|---" * 6 + "|"]
    for name in names:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as interpreter:
            lines += [
                format_row(name, row) for row in interpreter.submit(collect_rows, name).result()
            ]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
