"""Static pages for the rank report and the gate.

Jenkins' default content policy blocks scripts, inline styles and embedded images. So a page is
plain HTML and inline SVG, and takes its looks from a style sheet that lies beside it.
"""

import math
import re
from pathlib import Path
from typing import Any

import jinja2

from hyper_parallel.testing.findings import name_ranks, spans

_HERE = Path(__file__).parent
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control codes, overrides of the writing direction, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def human_bytes(count: float) -> str:
    """`512 B`, `1.5 KiB`, `16 MiB`."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min((max(int(count), 1).bit_length() - 1) // 10, len(units) - 1)
    return f"{round(count / 1024**power, 1):g} {units[power]}"


def human_seconds(seconds: float) -> str:
    """`40 µs`, `1.25 ms`, `3 s`."""
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{round(seconds, 2):g} s"


def percent(value: float) -> str:
    """Rounded down, so that a figure below a bar never prints as the bar."""
    return f"{math.floor(value * 10 + 1e-9) / 10:g}%"


def _markdown_code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_HERE),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(
    bytes=human_bytes,
    seconds=human_seconds,
    percent=percent,
    spans=spans,
    name_ranks=name_ranks,
    code=_markdown_code,
    thousands="{:,}".format,
    uncoloured=lambda text: _TERMINAL_COLOUR.sub("", text),
)


def render(template: str, **context: Any) -> str:
    """Fill one of this folder's templates. In HTML, every value is escaped."""
    page = _TEMPLATES.get_template(template).render(context)
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], page)


def write_page(path: Path, template: str, **context: Any) -> None:
    path.write_text(render(template, **context), encoding="utf-8")


def write_style_sheet(path: Path) -> None:
    path.write_bytes((_HERE / "style.css").read_bytes())
