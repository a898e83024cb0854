"""The plugin's command-line options and ini keys."""

from pathlib import Path
from typing import Any

import pytest

from hyper_parallel.testing.options import Options

_OPTIONS: dict[str, tuple[type, str]] = {
    "backend": (str, "fake (default), gloo, nccl or hccl"),
    "device": (str, "the backend's own by default; fake with cuda runs all ranks on one GPU"),
    "target": (str, "whose rules the fake backend enforces: nccl (default), hccl or gloo"),
    "isolate": (bool, "give every test fresh processes"),
    "sanitize": (bool, "watch every tensor operation for races and in-flight buffers"),
    "seed": (int, "the seed of torch, random and numpy on every rank (default 0)"),
    "timeout": (float, "seconds that a test may take (default 300)"),
    "require": (bool, "fail, and do not skip, when there are too few devices"),
    "report": (Path, "write the HTML report to this directory"),
    "update_snapshots": (bool, "rewrite communication snapshots"),
}
_INI_TYPES: dict[type, Any] = {bool: "bool", int: "int", float: "float"}


def flag(name: str) -> str:
    return f"--ranks-{name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("ranks", "tests on several ranks")
    for name, (kind, text) in _OPTIONS.items():
        action = "store_true" if kind is bool else "store"
        group.addoption(flag(name), action=action, default=None, help=text)
        parser.addini(f"ranks_{name}", text, default=None, type=_INI_TYPES.get(kind))


def read_options(config: pytest.Config) -> Options:
    chosen: dict[str, Any] = {}
    for name, (kind, _) in _OPTIONS.items():
        value, base = config.getoption(f"ranks_{name}"), config.invocation_params.dir
        try:
            if value is None:
                value, base = config.getini(f"ranks_{name}"), config.rootpath
            if value is not None:
                chosen[name] = base / value if kind is Path else kind(value)
                Options(**chosen)
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(f"{flag(name)} (ini key ranks_{name}): {error}") from None
    return Options(**chosen)
