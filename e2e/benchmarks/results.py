"""The file of results: a line of JSON for each event, written as it happens.

Several runs can add to one file. A later run's figures for a step on a system replace
an earlier run's, so a part that failed can be run again alone.
"""

import json
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Run:
    """The start of a run."""

    description: str
    rounds: int


@dataclass(frozen=True)
class Started:
    """A system is up."""

    system: str
    label: str
    idle_cores: float


@dataclass(frozen=True)
class Profile:
    """Where the time of all cores went, as shares of it."""

    # By the names in profiles.PARTS.
    shares: dict[str, float]
    # The functions that took most.
    hottest: dict[str, float]


@dataclass(frozen=True)
class Profiled:
    """One step on one system, in a round whose figures do not count."""

    system: str
    step: str
    profile: Profile


@dataclass(frozen=True)
class Outcome:
    """One round of one step on one system."""

    system: str
    step: str
    # By the names of the rows.
    values: dict[str, float] = field(default_factory=dict)
    capped: bool = False
    # For each operation, by the names in systems.COUNTS.
    counts: dict[str, float] = field(default_factory=dict)
    error: str | None = None


def append(path: Path, event: Run | Started | Outcome | Profiled) -> None:
    with path.open("a") as file:
        print(json.dumps({"event": type(event).__name__, **asdict(event)}), file=file)


class Results:
    def __init__(self, path: Path) -> None:
        self.runs: list[Run] = []
        self.systems: dict[str, Started] = {}
        # By system and step.
        self.outcomes: dict[tuple[str, str], list[Outcome]] = {}
        self.profiles: dict[tuple[str, str], Profile] = {}
        this_run: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
        for line in path.read_text().splitlines():
            fields = json.loads(line)
            match fields.pop("event"):
                case "Run":
                    self.runs.append(Run(**fields))
                    this_run = defaultdict(list)
                case "Started":
                    self.systems[fields["system"]] = Started(**fields)
                case "Profiled":
                    key = (fields["system"], fields["step"])
                    self.profiles[key] = Profile(**fields["profile"])
                case "Outcome":
                    outcome = Outcome(**fields)
                    key = (outcome.system, outcome.step)
                    this_run[key].append(outcome)
                    self.outcomes[key] = this_run[key]

    def of(self, system: str, step: str) -> list[Outcome]:
        return self.outcomes.get((system, step), [])

    def errors(self) -> list[Outcome]:
        everything = self.outcomes.values()
        return [outcome for rounds in everything for outcome in rounds if outcome.error]


def median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None
