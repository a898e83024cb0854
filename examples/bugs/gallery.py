"""Load the programs of the gallery. README.md gives the convention."""

import re
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Bug(NamedTuple):
    name: str
    kind: str
    faulty: Callable
    fixed: Callable
    ranks: int
    options: dict
    expected: list[str]

    def missing_from(self, report):
        """The lines and phrases that `report` should give and does not."""
        report = re.sub("# reported.*", "", report)  # A traceback quotes the marks themselves.
        return [
            text for text in self.expected if not re.search(rf"{re.escape(text)}(?!\d)", report)
        ]


def load(path):
    names = runpy.run_path(str(path))
    marks = (
        (number, re.search(r"# reported(?:: (.+))?$", line))
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
    )
    return Bug(
        name=f"{path.parent.name}/{path.stem}",
        kind=path.parent.name.replace("_", "-"),
        faulty=names["faulty"],
        fixed=names["fixed"],
        ranks=names.get("RANKS", 2),
        options=names.get("OPTIONS", {}),
        expected=[mark[1] or f"{path.name}:{number}" for number, mark in marks if mark],
    )


BUGS = [load(path) for path in sorted(Path(__file__).parent.glob("*/*.py"))]
