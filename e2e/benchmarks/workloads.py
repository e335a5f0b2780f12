"""One round of the workloads on one system.

Work is done on the first mount, while the second is up and idle, unless a step says
otherwise. Nothing is deleted but by the step that times it, since many systems delete
in the background, and that would disturb the next step.
"""

import json
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from inputs import GIT, Inputs
from machine import (
    GIB,
    GRACE_SECONDS,
    KIB,
    MIB,
    Command,
    Failure,
    Timeout,
    cpu_seconds,
    dirty_bytes,
    drop_caches,
    run,
    settle,
)
from results import Outcome
from systems import Instance

JOBS = 4
SMALL_FILE_BYTES = 32 * KIB
SHARED_FILE_BYTES = 4 * KIB
FILES_PER_DIRECTORY = 250
# For putting a tree to walk or the environment of `import torch` on a mount, which is not timed.
COPY_SECONDS = 90


@dataclass(frozen=True)
class Plan:
    rounds: int
    checkpoint_bytes: int  # per writer
    small_files: int
    empty_files: int  # and also shared files, and appended events
    real_files: int  # in the repository, and in the tar of images
    random_read_seconds: int
    big_cap_seconds: float  # for each workload on big files
    small_cap_seconds: float  # for the 32 KiB files; other small work has half
    real_cap_seconds: float  # for each command of the real work
    settle_seconds: float  # the longest wait for a quiet machine between workloads


FULL = Plan(
    rounds=3,
    checkpoint_bytes=128 * MIB,
    small_files=6000,
    empty_files=4000,
    real_files=500,
    random_read_seconds=2,
    big_cap_seconds=6,
    small_cap_seconds=3,
    real_cap_seconds=15,
    settle_seconds=3,
)
QUICK = Plan(
    rounds=1,
    checkpoint_bytes=16 * MIB,
    small_files=400,
    empty_files=400,
    real_files=100,
    random_read_seconds=1,
    big_cap_seconds=2,
    small_cap_seconds=1,
    real_cap_seconds=15,
    settle_seconds=0.2,
)


class Caches(Enum):
    """What is cached as a step begins."""

    # Whatever earlier steps left.
    WARM = auto()
    # Nothing in the kernel. That is cold for files that are larger than a client's cache.
    DROPPED = auto()
    # Nothing in the kernel, and nothing in the first client, which is a new process.
    REMOUNTED = auto()


@dataclass(frozen=True)
class Reading:
    """What one step measured."""

    # By the names of the rows.
    values: dict[str, float]
    # How many of the row's `per` the step did.
    operations: float = 1
    capped: bool = False
    # Whether the steps that need this one can run.
    is_usable: bool = True


@dataclass(frozen=True)
class Work:
    """What one run of the worker did."""

    seconds: float
    cpu_seconds: float
    bytes: int
    files: int
    stale_files: int
    paths: list[Path]  # those that it reached before the cap
    capped: bool

    @property
    def mib_rate(self) -> float:
        return self.bytes / MIB / self.seconds

    @property
    def gib(self) -> float:
        return self.bytes / GIB

    def file_reading(self, row: str, inputs_capped: bool = False) -> Reading:
        values = {row: self.files / self.seconds}
        return Reading(values, self.files, self.capped or inputs_capped)

    def must_match(self, written: "Work") -> None:
        if not self.capped and (
            self.files != written.files or self.bytes != written.bytes
        ):
            raise Failure(
                f"WRONG DATA: wrote {written.bytes} bytes in {written.files} files, "
                f"found {self.bytes} in {self.files}"
            )


class Round:
    """Each step of rows.STEPS is the method of its name."""

    def __init__(
        self, instance: Instance, plan: Plan, inputs: Inputs, number: int
    ) -> None:
        self.instance = instance
        self.plan = plan
        self.inputs = inputs
        self.number = number
        self.top = instance.first / f"round-{number}"
        # The steps that others can build on, and what the worker did in some of them.
        self.usable: set[str] = set()
        self.done: dict[str, Work] = {}
        # How far Millrace's counts rose in the latest `measured` block.
        self.counts: dict[str, float] = {}
        # What watches each `measured` block.
        self.observer: Callable[[], AbstractContextManager[None]] = nullcontext

    def run_step(self, step: str) -> Outcome:
        method: Callable[[], Reading] = getattr(self, step)
        reading = method()
        if reading.is_usable:
            self.usable.add(step)
        counts = {name: n / reading.operations for name, n in self.counts.items()}
        system = self.instance.system.name
        return Outcome(system, step, reading.values, reading.capped, counts)

    @contextmanager
    def measured(self, caches: Caches) -> Iterator[None]:
        """Begin on a quiet machine, and count the block's work with what it defers."""
        if caches == Caches.REMOUNTED:
            self.instance.remount()
        settle(self.plan.settle_seconds, self.instance.idle_cores)
        before = self.instance.counts()
        if caches != Caches.WARM:
            drop_caches()
        with self.observer():
            yield
        if before:
            settle(self.plan.settle_seconds, self.instance.idle_cores)
        after = self.instance.counts()
        self.counts = {name: n - before.get(name, 0) for name, n in after.items()}

    def work(
        self,
        operation: str,
        paths: list[Path],
        file_bytes: int,
        cap: float,
        processes: int = JOBS,
    ) -> Work:
        command = [self.inputs.worker, operation, processes, file_bytes, cap]
        listing = "".join(f"{path}\n" for path in paths)
        before = cpu_seconds()
        output = run(list(map(str, command)), cap + GRACE_SECONDS, listing)
        cpu = cpu_seconds() - before
        result = json.loads(output)
        done = result["files_per_process"]
        return Work(
            seconds=result["seconds"],
            cpu_seconds=cpu,
            bytes=result["bytes"],
            files=sum(done),
            stale_files=result["stale"],
            paths=[
                p for i, p in enumerate(paths) if i // processes < done[i % processes]
            ],
            capped=result["capped"],
        )

    def folder(self, name: str) -> Path:
        run(["mkdir", "-p", self.top / name])
        return self.top / name

    def has_kept(self, folder: Path) -> bool:
        """Whether an earlier round has made a folder that all rounds use."""
        return folder.name in run(["ls", folder.parent]).split()

    def file_name(self, folder: str, index: int) -> str:
        """A name that no other file has, since the name decides the contents."""
        return f"{folder}-{self.number}-{index}"

    def new_paths(self, name: str, count: int) -> list[Path]:
        """Make directories for `count` files, so that no two processes share one."""
        paths = []
        for i in range(count):
            directory = f"{i % JOBS}-{i // JOBS // FILES_PER_DIRECTORY}"
            paths.append(self.top / name / directory / self.file_name(name, i))
        run(["mkdir", "-p", *sorted({path.parent for path in paths})])
        return paths

    def on_second(self, path: Path) -> Path:
        return self.instance.second / path.relative_to(self.instance.first)

    # Big files

    def write(self) -> Reading:
        paths = self.new_paths("checkpoint", JOBS)
        size = self.plan.checkpoint_bytes
        with self.measured(Caches.DROPPED):
            dirty_before = dirty_bytes()
            written = self.work("write-fsync", paths, size, self.plan.big_cap_seconds)
            # When the servers are on this machine, data that is still dirty shows that
            # fsync did not reach the disk. The cost of syncing it is counted too.
            dirty = max(0, dirty_bytes() - dirty_before)
            start = time.monotonic()
            cpu_before = cpu_seconds()
            os.sync()
            seconds = written.seconds + time.monotonic() - start
            cpu = written.cpu_seconds + cpu_seconds() - cpu_before
        self.done["write"] = written
        values = {
            "write": written.mib_rate,
            "write_dirty": round(dirty / MIB),
            "write_synced": written.bytes / MIB / seconds,
            "write_cpu": cpu / written.gib,
        }
        return Reading(values, written.gib, written.capped)

    def read(self) -> Reading:
        written = self.done["write"]
        size = self.plan.checkpoint_bytes
        cap = self.plan.big_cap_seconds
        with self.measured(Caches.DROPPED):
            read = self.work("read", written.paths, size, cap)
        read.must_match(written)
        if self.number == 0:
            paths = [self.on_second(path) for path in written.paths]
            self.work("verify", paths, size, cap).must_match(written)
        self.done["read"] = read
        values = {"read": read.mib_rate, "read_cpu": read.cpu_seconds / read.gib}
        return Reading(values, read.gib, read.capped or written.capped)

    def mmap(self) -> Reading:
        written = self.done["write"]
        with self.measured(Caches.DROPPED):
            read = self.work("mmap", written.paths, 0, self.plan.big_cap_seconds, 1)
        read.must_match(written)
        return Reading({"mmap": read.mib_rate}, read.gib, read.capped or written.capped)

    def random(self) -> Reading:
        """One fio job per checkpoint file, each with one read in flight."""
        seconds = self.plan.random_read_seconds
        command = [
            "fio", "--output-format=json", "--readonly", "--thread", "--group_reporting",
            "--rw=randread", "--bs=4k", "--direct=1", "--ioengine=psync",
            "--time_based", f"--runtime={seconds}",
        ]  # fmt: skip
        for i, path in enumerate(self.done["write"].paths):
            command += [f"--name=job{i}", "--filename=" + str(path).replace(":", r"\:")]
        with self.measured(Caches.DROPPED):
            output = run(command, seconds + GRACE_SECONDS)
        result = json.loads(output[output.index("{") :])["jobs"][0]["read"]
        values = {
            "random": result["iops"],
            "random_p99": result["clat_ns"]["percentile"]["99.000000"] / 1e6,
        }
        return Reading(values, result["total_ios"])

    def records(self) -> Reading:
        """Four ranks read each checkpoint file together. Neighbours are on different mounts."""
        files = self.done["write"].paths
        size = min(map(int, run(["stat", "--format=%s", *files]).split()))
        paths = [
            self.on_second(file) if rank % 2 else file
            for file in files
            for rank in range(JOBS)
        ]
        with self.measured(Caches.DROPPED):
            read = self.work("records", paths, size, self.plan.big_cap_seconds / 3)
        values = {
            "records": read.mib_rate,
            "records_share": 100 * read.mib_rate / self.done["read"].mib_rate,
        }
        return Reading(values, read.gib, read.capped)

    # Small files

    def small_create(self) -> Reading:
        """No fsync, as when an archive is unpacked."""
        paths = self.new_paths("small", self.plan.small_files)
        cap = self.plan.small_cap_seconds
        with self.measured(Caches.WARM):
            written = self.work("write", paths, SMALL_FILE_BYTES, cap)
        self.done["small_create"] = written
        return written.file_reading("small_create")

    def small_read(self) -> Reading:
        written = self.done["small_create"]
        shuffled = random.Random(0).sample(written.paths, written.files)
        cap = self.plan.small_cap_seconds
        with self.measured(Caches.REMOUNTED):
            read = self.work("verify", shuffled, SMALL_FILE_BYTES, cap)
        read.must_match(written)
        return read.file_reading("small_read", written.capped)

    def stat_walk(self) -> Reading:
        """Every system walks the same tree of empty files. All rounds use one copy."""
        tree = self.instance.first / "tree"
        count = self.plan.small_files
        if not self.has_kept(tree):
            self.work("write", self.new_paths("walked", count), 0, COPY_SECONDS)
            run(["mv", self.top / "walked", tree])
        with self.measured(Caches.REMOUNTED):
            walk = self.work("walk", [tree], 0, self.plan.small_cap_seconds, 1)
        if not walk.capped and walk.files != count:
            raise Failure(f"WRONG DATA: found {walk.files} of {count} files")
        return walk.file_reading("stat_walk")

    def empty_create(self) -> Reading:
        paths = self.new_paths("empty", self.plan.empty_files)
        with self.measured(Caches.WARM):
            created = self.work("write", paths, 0, self.plan.small_cap_seconds / 2)
        self.done["empty_create"] = created
        return created.file_reading("empty_create")

    def unlink(self) -> Reading:
        created = self.done["empty_create"]
        cap = self.plan.small_cap_seconds / 2
        with self.measured(Caches.WARM):
            removed = self.work("unlink", created.paths, 0, cap)
        return removed.file_reading("unlink", created.capped)

    def shared(self) -> Reading:
        """Each file is written on one mount, and at once read and checked on the other."""
        folder = self.folder("shared")
        folders = [folder, self.on_second(folder)]
        paths = [
            folders[i % 2] / self.file_name("shared", i)
            for i in range(self.plan.empty_files)
        ]
        cap = self.plan.small_cap_seconds / 2
        with self.measured(Caches.WARM):
            work = self.work("exchange", paths, SHARED_FILE_BYTES, cap)
        values = {
            "shared": work.files / work.seconds,
            "shared_stale": 100 * work.stale_files / work.files,
        }
        return Reading(values, work.files, work.capped)

    # Real work

    def time_commands(self, row: str, caches: Caches, *commands: Command) -> Reading:
        """Time commands that print nothing if all is well. At the cap they are killed."""
        cap = self.plan.real_cap_seconds
        with self.measured(caches):
            start = time.monotonic()
            try:
                for command in commands:
                    if output := run(command, start + cap - time.monotonic()):
                        raise Failure(f"unexpected output: {output.splitlines()[0]}")
            except Timeout:
                return Reading({row: cap}, capped=True, is_usable=False)
            seconds = time.monotonic() - start
        return Reading({row: seconds})

    def time_program(self, row: str, caches: Caches, *arguments: object) -> Reading:
        """Run a function of programs.py, which times itself and keeps to its cap."""
        with self.measured(caches):
            result = json.loads(run(self.inputs.program(*arguments)))
        values = {row: result["done"] / result["seconds"]}
        return Reading(values, result["done"], result["capped"])

    def git_clone(self) -> Reading:
        source = self.inputs.repository.as_uri()
        clone: Command = [*GIT, "clone", "--quiet", source, self.folder("git")]
        return self.time_commands("git_clone", Caches.WARM, clone)

    def git_status(self) -> Reading:
        status: Command = [*GIT, "-C", self.top / "git", "status", "--porcelain"]
        # Git reads every file that is as new as its index, until it has written a later one.
        time.sleep(1)
        run(status)
        return self.time_commands("git_status", Caches.WARM, status)

    def environment(self) -> Reading:
        folder = self.folder("venv")
        python: Command = [self.inputs.python, "-I", "-m"]
        make: Command = [*python, "venv", "--without-pip", folder]
        install: Command = [
            *python, "pip", "--isolated", "--python", folder, "install", "--quiet",
            "--no-index", "--no-compile", "--no-cache-dir", *sorted(self.inputs.wheels.iterdir()),
        ]  # fmt: skip
        return self.time_commands("environment", Caches.WARM, make, install)

    def import_torch(self, row: str, caches: Caches) -> Reading:
        python = self.instance.first / "conda/bin/python"
        return self.time_commands(row, caches, [python, "-IBc", "import torch"])

    def import_cold(self) -> Reading:
        """The interpreter and its libraries are on the mount too. All rounds use one copy."""
        folder = self.instance.first / "conda"
        if not self.has_kept(folder):
            run(["mkdir", folder])
            parts = "".join(f"{part}\n" for part in self.inputs.environment_parts)
            unpack: Command = ["tar", "--no-same-owner", "-C", folder, "-xf"]
            run(["xargs", "-P0", "-n1", *unpack], COPY_SECONDS, parts)
        return self.import_torch("import_cold", Caches.REMOUNTED)

    def import_again(self) -> Reading:
        return self.import_torch("import_again", Caches.WARM)

    def untar(self) -> Reading:
        unpack: Command = ["tar", "--no-same-owner", "-xf", self.inputs.images]
        return self.time_commands(
            "untar", Caches.WARM, [*unpack, "-C", self.folder("images")]
        )

    def loader(self) -> Reading:
        arguments = ["load-images", self.top / "images", self.plan.small_cap_seconds]
        reading = self.time_program("loader", Caches.REMOUNTED, *arguments)
        if not reading.capped and reading.operations != self.plan.real_files:
            raise Failure(f"WRONG DATA: only {reading.operations} images were found")
        return reading

    def append(self) -> Reading:
        file = self.folder("logs") / "events"
        arguments = [file, self.plan.empty_files, self.plan.small_cap_seconds / 2]
        reading = self.time_program("append", Caches.WARM, "append", *arguments)
        run(self.inputs.program("check-appends", file, reading.operations))
        return reading
