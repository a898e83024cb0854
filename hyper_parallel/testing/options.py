"""The options that pytest, `run_ranks` and the command line share."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

DEVICE_OF_BACKEND = {"fake": "cpu", "gloo": "cpu", "nccl": "cuda", "hccl": "npu"}
TARGETS = ("nccl", "hccl", "gloo")
MAX_SIZE = 4096


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_size(size: object) -> None:
    if isinstance(size, bool) or not isinstance(size, int) or not 1 <= size <= MAX_SIZE:
        raise ValueError(
            f"a world's size must be a positive integer, at most {MAX_SIZE} ranks, not {size!r}"
        )


@dataclass(frozen=True)
class Options:
    backend: str = "fake"
    device: str | None = None
    target: str = "nccl"
    isolate: bool = False
    sanitize: bool = False
    seed: int = 0
    timeout: float = 300
    require: bool = False
    report: str | Path | None = None
    update_snapshots: bool = False

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, tuple(DEVICE_OF_BACKEND))
        check_choice("target", self.target, TARGETS)
        own = DEVICE_OF_BACKEND[self.backend]
        devices = {"fake": ("cpu", "cuda", "npu"), "gloo": ("cpu", "cuda")}.get(
            self.backend, (own,)
        )
        check_choice(f"the device of the {self.backend} backend", self.device_type, devices)
        for name in ("isolate", "sanitize", "require", "update_snapshots"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if type(self.seed) is not int or not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be an integer from 0 to 2**32 - 1, not {self.seed!r}")
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}")

    @property
    def device_type(self) -> str:
        return self.device or DEVICE_OF_BACKEND[self.backend]


class RunningTest(NamedTuple):
    path: Path
    name: str
    nodeid: str


# The pytest session's options and its current test, for code that runs outside any rank.
session_options = Options()
session_test: RunningTest | None = None
