"""What is measured, and Millrace's goals for it."""

from dataclasses import dataclass, field
from enum import Enum, auto

# The bytes that reach the drives for each byte that is written at 4+2.
PARITY_FACTOR = 1.5


class Group(Enum):
    BIG_FILES = auto()
    SMALL_FILES = auto()
    REAL_WORK = auto()


@dataclass(frozen=True)
class Row:
    name: str
    group: Group
    label: str
    unit: str
    # What the counts of requests are divided by. A row without it has no counts.
    per: str | None = None
    # The step that measures it, if that has another name.
    part_of: str | None = None
    lower_is_better: bool = False
    # Whether the systems are compared by it, or it only explains another row.
    is_ranked: bool = True
    # The lead that each of Millrace's systems is to have over the best peer.
    goals: dict[str, float] = field(default_factory=dict)

    @property
    def step(self) -> str:
        return self.part_of or self.name

    @property
    def heading(self) -> str:
        return f"{self.label}, {self.unit}"


# The other goals: shares of a plain folder's rate or time, and of the streaming rate.
WRITE_SHARE_GOAL = 0.9
RELAXED_SLOWDOWN_GOAL = 3
RECORDS_SHARE_GOAL = 1 / 3

BIG, SMALL, REAL = Group.BIG_FILES, Group.SMALL_FILES, Group.REAL_WORK
# fmt: off
ROWS = [
    Row("write", BIG, "Checkpoint write and fsync", "MiB/s", per="GiB"),
    Row("write_dirty", BIG, "Left unsynced by the checkpoint's fsync", "MiB", part_of="write", is_ranked=False),
    Row("write_synced", BIG, "Checkpoint write with a machine-wide sync", "MiB/s", part_of="write", is_ranked=False),
    Row("write_cpu", BIG, "CPU for writing", "s/GiB", part_of="write", lower_is_better=True, goals={"etcd": 3, "embedded": 3}),
    Row("read", BIG, "Cold sequential read", "MiB/s", per="GiB", goals={"etcd": 4, "embedded": 4}),
    Row("read_cpu", BIG, "CPU for reading", "s/GiB", part_of="read", lower_is_better=True, goals={"etcd": 4, "embedded": 4}),
    Row("mmap", BIG, "Cold mmap read", "MiB/s", per="GiB", goals={"etcd": 1.5, "embedded": 2}),
    Row("random", BIG, "4 KiB random read", "IOPS", per="read", goals={"etcd": 3, "embedded": 3}),
    Row("random_p99", BIG, "4 KiB random read's p99", "ms", part_of="random", lower_is_better=True, goals={"etcd": 4, "embedded": 5}),
    Row("records", BIG, "Interleaved records on two mounts", "MiB/s", per="GiB"),
    Row("records_share", BIG, "Interleaved records on two mounts", "% of the sequential read", part_of="records", is_ranked=False),
    Row("small_create", SMALL, "32 KiB create", "files/s", per="file", goals={"etcd": 3, "embedded": 5}),
    Row("small_read", SMALL, "Cold shuffled 32 KiB read", "files/s", per="file", goals={"etcd": 3, "embedded": 3}),
    Row("stat_walk", SMALL, "Cold stat walk", "files/s", per="file", goals={"etcd": 2, "embedded": 2}),
    Row("empty_create", SMALL, "Empty create", "files/s", per="file", goals={"etcd": 2, "embedded": 3, "relaxed": 10}),
    Row("unlink", SMALL, "Unlink", "files/s", per="file", goals={"etcd": 1.2, "embedded": 2, "relaxed": 5}),
    Row("shared", SMALL, "Two clients in one folder", "files/s", per="file"),
    Row("shared_stale", SMALL, "Two clients in one folder", "% of files not seen at once", part_of="shared", is_ranked=False),
    Row("git_clone", REAL, "`git clone`", "s", per="run", lower_is_better=True),
    Row("git_status", REAL, "`git status`", "s", per="run", lower_is_better=True),
    Row("environment", REAL, "Making a Python environment", "s", per="run", lower_is_better=True),
    Row("import_cold", REAL, "Cold `import torch`", "s", per="run", lower_is_better=True),
    Row("import_again", REAL, "`import torch` again", "s", per="run", lower_is_better=True),
    Row("untar", REAL, "Unpacking a tar of images", "s", per="run", lower_is_better=True),
    Row("loader", REAL, "Cold DataLoader epoch", "images/s", per="image"),
    Row("append", REAL, "Open, append and close", "events/s", per="event"),
]
# fmt: on

# The steps in the order in which they run, each with the group of its rows.
STEPS = {row.step: row.group for row in ROWS}
# The step whose files or figures a step uses.
NEEDS = {
    "read": "write",
    "mmap": "write",
    "random": "write",
    "records": "read",
    "small_read": "small_create",
    "unlink": "empty_create",
    "git_status": "git_clone",
    "import_again": "import_cold",
    "loader": "untar",
}


def with_needs(names: list[str]) -> list[str]:
    """The steps that these steps or groups take, in their order."""
    chosen = {
        step
        for step, group in STEPS.items()
        if step in names or group.name.lower() in names
    }
    for step in reversed(STEPS):
        if step in chosen and step in NEEDS:
            chosen.add(NEEDS[step])
    return [step for step in STEPS if step in chosen]


def profiled_steps(system: str) -> list[str]:
    """The steps in which one of Millrace's systems has a goal or waits for etcd, with those that they need."""
    others = ["real_work"] if system == "relaxed" else ["write", "records"]
    if system == "etcd":
        others += ["shared", "git_clone", "environment", "untar", "append"]
    return with_needs([row.step for row in ROWS if system in row.goals] + others)
