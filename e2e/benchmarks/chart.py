"""An SVG chart of Millrace's leads over the best peer, on a logarithmic scale."""

import math
from dataclasses import dataclass
from html import escape

COLOURS = {"etcd": "#1f5f99", "embedded": "#8fbbdd", "relaxed": "#d98c3f"}
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
WIDTH = 800
BAR_HEIGHT = 12
ROW_GAP = 8
TOP = 56


@dataclass(frozen=True)
class Bar:
    system: str
    lead: float
    goal: float | None


def place(ratio: float) -> int:
    return round(390 + 66 * math.log2(min(max(ratio, TICKS[0]), TICKS[-1])))


def text(x: int, y: int, anchor: str, words: str, size: int = 13) -> str:
    attributes = f'x="{x}" y="{y}" text-anchor="{anchor}" font-size="{size}"'
    return f"<text {attributes}>{escape(words)}</text>"


def line(path: str, colour: str, width: int = 1) -> str:
    return f'<path d="{path}" stroke="{colour}" stroke-width="{width}"/>'


def draw_bar(bar: Bar, top: int) -> list[str]:
    path = f"M{place(1)} {top + BAR_HEIGHT // 2}H{place(bar.lead)}"
    parts = [
        line(path, COLOURS[bar.system], BAR_HEIGHT - 2),
        text(WIDTH - 10, top + BAR_HEIGHT - 2, "end", f"{bar.lead:.2f}×", 11),
    ]
    if bar.goal:
        parts.append(line(f"M{place(bar.goal)} {top}v{BAR_HEIGHT}", "black", 2))
    return parts


def chart(rows: dict[str, list[Bar]], legend: dict[str, str]) -> str:
    """`rows` is by label, and `legend` has the label of each system."""
    body = []
    bottom = TOP + ROW_GAP
    for label, bars in rows.items():
        middle = bottom + BAR_HEIGHT * len(bars) // 2
        body.append(text(place(TICKS[0]) - 10, middle + 4, "end", label))
        for bar in bars:
            body += draw_bar(bar, bottom)
            bottom += BAR_HEIGHT
        bottom += ROW_GAP

    title = (
        "Millrace's lead over the best peer, with two clients; a black mark is a goal"
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" font-family="sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(WIDTH // 2, 20, "middle", title),
    ]
    for number, (system, label) in enumerate(legend.items()):
        left = place(TICKS[0]) + 160 * number
        parts.append(line(f"M{left} 40h14", COLOURS[system], BAR_HEIGHT - 2))
        parts.append(text(left + 20, 44, "start", label))
    for tick in TICKS:
        parts.append(line(f"M{place(tick)} {TOP}V{bottom}", "#ccc"))
        parts.append(text(place(tick), bottom + 16, "middle", f"{tick:g}×"))
    return "\n".join([*parts, *body, "</svg>", ""])
