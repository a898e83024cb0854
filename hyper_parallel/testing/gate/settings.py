"""The gate's settings: the command line, then `pyproject.toml`, then the defaults."""

import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from hyper_parallel.testing.gate.errors import CannotJudge

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TABLE = "[tool.hyper-parallel.gate]"


@dataclass(frozen=True)
class Settings:
    fail_under: float = 80
    file_fail_under: float = 0
    total_fail_under: float = 0
    branch: bool = False
    compare_branch: str | None = None
    output: str = "coverage_reports"


def load_settings(project: Path, **options: Any) -> Settings:
    """An option that is None was not given."""
    values = {}
    for key, value in _read_table(project / "pyproject.toml").items():
        name = key.replace("-", "_")
        if name in values:
            raise CannotJudge(f"{_TABLE} sets {key} twice.", "Keep one of the two.")
        values[name] = _checked(name, value, f"{key} in {_TABLE}")
    for name, value in options.items():
        if value is not None:
            values[name] = _checked(name, value, "--" + name.replace("_", "-"))
    return Settings(**values)


def _read_table(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise CannotJudge(f"{path.name} is not valid TOML: {error}.", "Mend the file.") from error
    for keys in (["tool"], ["hyper-parallel", "hyper_parallel"], ["gate"]):
        table = next((table[key] for key in keys if key in table), {})
        if not isinstance(table, dict):
            raise CannotJudge(f"{keys[0]} in {path.name} is not a table.", f"Write {_TABLE}.")
    return table


def _checked(name: str, value: Any, origin: str) -> Any:
    known = [field.name for field in fields(Settings)]
    if name not in known:
        keys = ", ".join(known).replace("_", "-")
        raise CannotJudge(f"{origin} is not a setting.", f"The settings are {keys}.")
    if name.endswith("fail_under"):
        valid, wanted = type(value) in (int, float) and 0 <= value <= 100, "a number from 0 to 100"
    elif name == "branch":
        valid, wanted = isinstance(value, bool), "true or false"
    else:
        valid, wanted = isinstance(value, str) and value != "", "a string that is not empty"
    if not valid:
        raise CannotJudge(f"{origin} is {value!r}.", f"It must be {wanted}.")
    return value
