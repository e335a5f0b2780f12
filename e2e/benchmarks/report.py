"""Turns a file of results into Markdown for docs/concepts/performance.md, and a chart.

report.py RESULTS.jsonl    prints the Markdown, and writes RESULTS.md and RESULTS.svg
"""

import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from chart import Bar, chart
from profiles import PARTS
from results import Results, median
from rows import (
    PARITY_FACTOR,
    RECORDS_SHARE_GOAL,
    RELAXED_SLOWDOWN_GOAL,
    ROWS,
    STEPS,
    WRITE_SHARE_GOAL,
    Group,
    Row,
)
from systems import COUNTS, SYSTEMS, Kind

BY_NAME = {row.name: row for row in ROWS}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"


def table(header: list[str], body: list[list[str]]) -> str:
    """Rows with nothing but their label are left out, and so is a table with no rows."""
    body = [cells for cells in body if any(cells[1:])]
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def paragraph(sentences: list[str]) -> str:
    return textwrap.fill(" ".join(sentences), 120, break_on_hyphens=False)


@dataclass(frozen=True)
class Figure:
    """The median of a system's rounds of a row."""

    row: Row
    value: float
    rounds: int
    capped: bool

    @property
    def is_bound(self) -> bool:
        """Whether a command was killed, so that its true time is longer."""
        return self.capped and self.row.unit == "s"

    def times_better_than(self, other: "Figure") -> float:
        ratio = self.value / other.value
        return 1 / ratio if self.row.lower_is_better else ratio


class Report:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.rounds = max(run.rounds for run in results.runs)
        self.ours = self.names(Kind.MILLRACE)
        self.peers = sorted(self.names(Kind.PEER))

    def names(self, kind: Kind) -> list[str]:
        return [
            name
            for name, system in SYSTEMS.items()
            if system.kind == kind and name in self.results.systems
        ]

    def label(self, system: str) -> str:
        return self.results.systems[system].label

    def figure(self, system: str, row: Row) -> Figure | None:
        rounds = [one for one in self.results.of(system, row.step) if not one.error]
        value = median([one.values[row.name] for one in rounds])
        if value is None:
            return None
        return Figure(row, value, len(rounds), any(one.capped for one in rounds))

    def cell(self, system: str, row: Row) -> str:
        figure = self.figure(system, row)
        if figure is None:
            return "failed" if self.results.of(system, row.step) else ""
        text = number(figure.value) + ("†" if figure.capped else "")
        return text + ("‡" if figure.rounds < self.rounds else "")

    def best_peer(self, row: Row) -> str | None:
        values = {
            peer: figure.value
            for peer in self.peers
            if (figure := self.figure(peer, row)) and figure.value
        }
        pick = min if row.lower_is_better else max
        return pick(values, key=lambda peer: values[peer]) if values else None

    def lead(self, system: str, row: Row) -> float | None:
        peer = self.best_peer(row)
        ours = self.figure(system, row)
        theirs = self.figure(peer, row) if peer else None
        if not (row.is_ranked and ours and ours.value and theirs) or ours.is_bound:
            return None
        return ours.times_better_than(theirs)

    def figures(self, groups: set[Group]) -> str:
        systems = [*self.ours, *self.peers, *self.names(Kind.PLAIN)]
        body = [
            [row.heading, *(self.cell(system, row) for system in systems)]
            for row in ROWS
            if row.group in groups
        ]
        return table(["Measurement", *map(self.label, systems)], body)

    def notes(self) -> str:
        idle = ", ".join(
            f"{self.results.systems[name].idle_cores:.2f} for {SYSTEMS[name].label}"
            for name in self.peers
        )
        sentences = [
            f"The figures are medians of {self.rounds} rounds."
            if self.rounds > 1
            else "The figures are from one round.",
            "† means that a time cap cut short the work, or the making of its files;",
            "a time with † is less than the true one.",
            "‡ means fewer rounds: peers do the real work once, and a round may have",
            "failed or been left out for lack of time.",
            "An empty cell was not run, or needed a step that did not finish.",
            self.results.runs[-1].description,
        ]
        if len(self.results.runs) > 1:
            sentences.append(
                f"The figures were gathered in {len(self.results.runs)} runs."
            )
        if idle:
            sentences.append(
                f"The cores that were busy with a peer at rest were {idle}."
            )
        return paragraph(sentences)

    def lead_cell(self, system: str, row: Row) -> str:
        lead = self.lead(system, row)
        goal = row.goals.get(system)
        if lead is None:
            return ""
        if goal is None:
            return f"{lead:.2f}×"
        return f"{lead:.2f}× (goal {goal:g}×, {verdict(lead >= goal)})"

    def leads(self) -> str:
        body = []
        for row in ROWS:
            cells = [self.lead_cell(system, row) for system in self.ours]
            if any(cells) and (peer := self.best_peer(row)):
                body.append([row.label, SYSTEMS[peer].label, *cells])
        header = ["Lead over the best peer", "Best peer", *map(self.label, self.ours)]
        return table(header, body)

    def slowdown(self, system: str, row: Row) -> float | None:
        """How many times as long as a plain folder the system takes."""
        ours = self.figure(system, row)
        plain = self.figure("local", row)
        return plain.times_better_than(ours) if ours and plain else None

    def write_share_cell(self, system: str) -> str:
        slowdown = self.slowdown(system, BY_NAME["write"])
        if slowdown is None:
            return ""
        share = PARITY_FACTOR / slowdown
        met = verdict(share >= WRITE_SHARE_GOAL)
        return f"{share:.0%} (goal {WRITE_SHARE_GOAL:.0%}, {met})"

    def records_share_cell(self, system: str) -> str:
        figure = self.figure(system, BY_NAME["records_share"])
        if figure is None:
            return ""
        share = figure.value / 100
        met = verdict(share >= RECORDS_SHARE_GOAL)
        return f"{share:.0%} (goal {RECORDS_SHARE_GOAL:.0%}, {met})"

    def slowdown_cell(self, system: str, row: Row) -> str:
        slowdown = self.slowdown(system, row)
        figure = self.figure(system, row)
        if slowdown is None or figure is None:
            return ""
        text = f"{number(slowdown)}×" + ("†" if figure.is_bound else "")
        if system != "relaxed":
            return text
        met = verdict(slowdown <= RELAXED_SLOWDOWN_GOAL and not figure.is_bound)
        return f"{text} (goal {RELAXED_SLOWDOWN_GOAL}×, {met})"

    def shares(self) -> str:
        body = [
            [
                "Checkpoint write with its parity, as a share of a plain folder's rate",
                *map(self.write_share_cell, self.ours),
            ],
            [
                "Interleaved records, as a share of the sequential read's rate",
                *map(self.records_share_cell, self.ours),
            ],
        ]
        body += [
            [
                f"{row.label}, as a multiple of a plain folder's time",
                *(self.slowdown_cell(system, row) for system in self.ours),
            ]
            for row in ROWS
            if row.group == Group.REAL_WORK
        ]
        return table(["Measurement", *map(self.label, self.ours)], body)

    def counts(self, system: str) -> str:
        body = []
        for row in ROWS:
            figure = self.figure(system, row)
            if not (row.per and figure):
                continue
            rounds = [one.counts for one in self.results.of(system, row.step)]
            cells = [row.heading, self.cell(system, row), row.per]
            for name in COUNTS:
                count = median([counts[name] for counts in rounds if name in counts])
                cells.append("" if count is None else number(round(count, 2)))
            body.append(cells)
        return table([self.label(system), "Figure", "Counts for each", *COUNTS], body)

    def profile(self, system: str) -> str:
        body = []
        for step in STEPS:
            profile = self.results.profiles.get((system, step))
            if profile is None:
                continue
            shares = [f"{profile.shares[part]:.0%}" for part in PARTS]
            hottest = [f"`{name}` {part:.0%}" for name, part in profile.hottest.items()]
            body.append([BY_NAME[step].label, *shares, ", ".join(hottest)])
        return table([self.label(system), *PARTS, "Busiest functions"], body)

    def failures(self) -> str:
        lines = [
            f"- **{SYSTEMS[one.system].label} failed**"
            + (f" in `{one.step}`" if one.step in STEPS else "")
            + f": {one.error}"
            for one in self.results.errors()
        ]
        return "\n".join(dict.fromkeys(lines))

    def markdown(self) -> str:
        parts = [
            self.figures({Group.BIG_FILES, Group.SMALL_FILES}),
            self.figures({Group.REAL_WORK}),
            self.notes(),
            self.failures(),
        ]
        sections = {
            "Leads and goals": [self.leads(), self.shares()],
            "Requests, round trips and flushes": list(map(self.counts, self.ours)),
            "Profiles": list(map(self.profile, self.ours)),
        }
        for heading, tables in sections.items():
            if any(tables):
                parts += [f"### {heading}", *tables]
        return "\n\n".join(filter(None, parts)) + "\n"

    def svg(self) -> str:
        rows = {}
        for row in ROWS:
            bars = [
                Bar(system, lead, row.goals.get(system))
                for system in self.ours
                if (lead := self.lead(system, row))
            ]
            if bars:
                rows[row.label.replace("`", "")] = bars
        return chart(rows, {system: self.label(system) for system in self.ours})


def publish(results: Path) -> None:
    report = Report(Results(results))
    markdown = results.with_suffix(".md")
    svg = results.with_suffix(".svg")
    markdown.write_text(report.markdown())
    svg.write_text(report.svg())
    print(report.markdown(), flush=True)
    print(f"The report is in {markdown}, and the chart in {svg}.", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    publish(Path(sys.argv[1]))
