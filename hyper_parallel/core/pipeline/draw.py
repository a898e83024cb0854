"""Pictures of a timeline: one row for each rank, time to the right."""

from html import escape

from hyper_parallel.core.pipeline.actions import B, F, I, Plan, W
from hyper_parallel.core.pipeline.simulator import simulate

UNIT, ROW, MARGIN, HEADER = 16, 24, 52, 44  # pixels
LEGEND = {F: "forward", B: "backward", I: "input half", W: "weight half"}
HUES = {F: 212, B: 140, I: 175, W: 38}


def to_text(plan: Plan) -> str:
    """Cells read stage, kind, microbatch: `2F0`. Dots are idle time."""
    width = 1 + max(len(str(action)) for actions in plan for action in actions)
    lines = []
    for rank, spans in enumerate(simulate(plan).spans):
        line, clock = f"rank {rank:<{len(str(len(plan) - 1))}} ", 0.0
        for action, start, end in spans:
            line += ".".ljust(width) * int(start - clock)
            line += str(action).ljust(width * int(end - start) - 1, "-" if end > start + 1 else " ")
            line, clock = line + " ", end
        lines.append(line.rstrip())
    return "\n".join(lines)


def to_svg(plan: Plan, title: str = "") -> str:
    """Boxes show the microbatch; a rank's later stages are darker."""
    timeline = simulate(plan)
    width = max(MARGIN + int(timeline.makespan) * UNIT + 8, 480)
    height = HEADER + len(plan) * ROW + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="4" y="15" font-size="13" font-weight="bold">{escape(title)}</text>',
    ]
    for column, (kind, label) in enumerate(LEGEND.items()):
        x: float = MARGIN + 100 * column
        parts.append(
            f'<rect x="{x}" y="24" width="12" height="12" fill="hsl({HUES[kind]},60%,75%)"/>'
            f'<text x="{x + 16}" y="34">{label}</text>'
        )
    for rank, spans in enumerate(timeline.spans):
        y = HEADER + rank * ROW
        own = sorted({span.action.stage for span in spans})
        parts.append(f'<text x="4" y="{y + 16}">rank {rank}</text>')
        for action, start, end in spans:
            x, size = MARGIN + start * UNIT, (end - start) * UNIT
            lightness = 78 - 45 * own.index(action.stage) // max(1, len(own) - 1)
            parts.append(
                f'<g><title>{action}</title><rect x="{x}" y="{y}" width="{size - 1}" '
                f'height="{ROW - 2}" fill="hsl({HUES[action.kind]},60%,{lightness}%)"/>'
                f'<text x="{x + size / 2}" y="{y + 15}" text-anchor="middle" '
                f'fill="{"black" if lightness > 50 else "white"}">{action.microbatch}</text></g>'
            )
    return "\n".join([*parts, "</svg>\n"])
