"""The results as a table, and as a chart of Millrace's lead over the best peer."""

import math
import statistics
from dataclasses import dataclass

from workloads import Target


@dataclass(frozen=True)
class Row:
    metric: str
    label: str
    goal: float | None = None
    lower_is_better: bool = False


ROWS = [
    Row("write", "Checkpoint write and fsync, MiB/s", 2),
    Row("write_dirty", "Left unsynced by that fsync, MiB"),
    Row("write_synced", "The same write with a machine-wide sync, MiB/s"),
    Row("write_cpu", "CPU for writing, s/GiB", 3, lower_is_better=True),
    Row("read", "Cold sequential read, MiB/s", 3),
    Row("read_cpu", "CPU for reading, s/GiB", 3, lower_is_better=True),
    Row("mmap", "Cold mmap read, MiB/s", 1.2),
    Row("random_iops", "4 KiB random read, IOPS", 3),
    Row("random_p99", "4 KiB random read, p99 in ms", 4, lower_is_better=True),
    Row("small_create", "32 KiB create, files/s", 5),
    Row("small_read", "Cold shuffled 32 KiB read, files/s", 3),
    Row("empty_create", "Empty create, files/s", 3),
    Row("unlink", "Unlink, files/s", 2),
    Row("stat_walk", "Cold stat walk, files/s", 1.2),
]


def median(target: Target, row: Row) -> float | None:
    samples = target.samples.get(row.metric)
    return statistics.median(samples) if samples else None


def lead(targets: list[Target], row: Row) -> float | None:
    """The plain folder shows the disk's limit, and is no peer."""
    found = {
        target.name: median(target, row) for target in targets if target.name != "local"
    }
    ours = found.pop("millrace", None)
    peers = [value for value in found.values() if value]
    if not (ours and peers and row.goal):
        return None
    return min(peers) / ours if row.lower_is_better else ours / max(peers)


def cell(target: Target, row: Row) -> str:
    value = median(target, row)
    if value is None:
        return "failed"
    text = (
        f"{value:,.0f}"
        if value >= 100 or row.metric == "write_dirty"
        else f"{value:.3g}"
    )
    return text + ("†" if row.metric in target.capped else "")


def table(targets: list[Target]) -> str:
    lines = [
        ["", *(target.name for target in targets), "Lead", "Goal"],
        ["---"] * (len(targets) + 3),
    ]
    for row in ROWS:
        ratio = lead(targets, row)
        verdict = ["", ""]
        if ratio and row.goal:
            verdict = [
                f"{ratio:.2f}×",
                f"{row.goal:g}×, {'met' if ratio >= row.goal else 'missed'}",
            ]
        lines.append([row.label, *(cell(target, row) for target in targets), *verdict])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(targets: list[Target]) -> str:
    def place(ratio: float) -> int:
        return round(400 + 80 * math.log2(min(max(ratio, 0.4), 12)))

    def text(x: int, y: int, anchor: str, words: str) -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'

    bars = [
        (
            row.label.rsplit(",", 1)[0] if "random" not in row.metric else row.label,
            ratio,
            row.goal,
        )
        for row in ROWS
        if (ratio := lead(targets, row)) and row.goal
    ]
    bottom = 40 + 24 * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {bottom + 28}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(
            380,
            20,
            "middle",
            "Millrace's lead over the best peer on each row; the black mark is the goal",
        ),
    ]
    for tick in (0.5, 1, 2, 4, 8):
        parts += [
            f'<path d="M{place(tick)} 34V{bottom}" stroke="#ccc"/>',
            text(place(tick), bottom + 16, "middle", f"{tick:g}×"),
        ]
    for number, (label, ratio, goal) in enumerate(bars):
        top, colour = 40 + 24 * number, "#2a7ab0" if ratio >= goal else "#d98c3f"
        parts += [
            text(280, top + 13, "end", label),
            f'<path d="M400 {top + 8}H{place(ratio)}" stroke="{colour}" stroke-width="16"/>',
            f'<path d="M{place(goal)} {top - 2}v20" stroke="black" stroke-width="2"/>',
            text(750, top + 13, "end", f"{ratio:.2f}×"),
        ]
    return "\n".join([*parts, "</svg>", ""])
