"""The workloads, run on one mount. Cold means that the kernel's caches were dropped first."""

import json
import os
import random
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from machine import GIB, KIB, MIB, Failure, cpu_seconds, dirty_bytes, run, settle

JOBS = 4
SMALL_FILE_BYTES = 32 * KIB
FILES_PER_DIRECTORY = 250


@dataclass(frozen=True)
class Plan:
    rounds: int
    checkpoint_bytes: int  # per writer
    mmap_bytes: int
    small_files: int
    empty_files: int
    random_read_seconds: int
    big_cap_seconds: float  # for each workload on big files
    small_cap_seconds: float  # for each workload on small or empty files
    settle_seconds: float  # the longest wait for a quiet machine between workloads


FULL = Plan(
    rounds=3,
    checkpoint_bytes=256 * MIB,
    mmap_bytes=512 * MIB,
    small_files=8000,
    empty_files=4000,
    random_read_seconds=3,
    big_cap_seconds=20,
    small_cap_seconds=12,
    settle_seconds=3,
)
QUICK = Plan(
    rounds=3,
    checkpoint_bytes=32 * MIB,
    mmap_bytes=64 * MIB,
    small_files=1000,
    empty_files=1000,
    random_read_seconds=1,
    big_cap_seconds=4,
    small_cap_seconds=2,
    settle_seconds=0.2,
)


@dataclass
class Work:
    """What one run of the worker did."""

    seconds: float
    cpu_seconds: float
    bytes: int
    files: int
    paths: list[Path]  # those that it reached before the cap
    capped: bool

    @property
    def mib_rate(self) -> float:
        return self.bytes / MIB / self.seconds

    @property
    def file_rate(self) -> float:
        return self.files / self.seconds

    def must_match(self, written: "Work") -> None:
        if not self.capped and (self.files, self.bytes) != (
            written.files,
            written.bytes,
        ):
            raise Failure(
                f"WRONG DATA: wrote {written.bytes} bytes in {written.files} files, "
                f"found {self.bytes} in {self.files}"
            )


class Target:
    """One mount, its workloads, and their results."""

    def __init__(self, name: str, mount: Path, plan: Plan, worker: Path) -> None:
        self.name, self.plan, self.worker = name, plan, worker
        self.root = mount / f"bench-{os.getpid()}"
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.capped: set[str] = set()
        self.errors: list[str] = []

    def record(self, metric: str, value: float, capped: bool = False) -> None:
        self.samples[metric].append(value)
        if capped:
            self.capped.add(metric)

    def work(
        self,
        operation: str,
        paths: list[Path],
        file_bytes: int,
        cap: float,
        processes: int = JOBS,
    ) -> Work:
        command = [
            str(self.worker),
            operation,
            str(processes),
            str(file_bytes),
            str(cap),
        ]
        listing = "".join(f"{path}\n" for path in paths)
        before = cpu_seconds()
        result = json.loads(run(command, cap, listing))
        cpu = cpu_seconds() - before
        done = result["files_per_process"]
        reached = [
            path for i, path in enumerate(paths) if i // processes < done[i % processes]
        ]
        return Work(
            result["seconds"],
            cpu,
            result["bytes"],
            sum(done),
            reached,
            result["capped"],
        )

    def go_cold(self) -> None:
        settle(self.plan.settle_seconds)
        Path("/proc/sys/vm/drop_caches").write_text("3")

    def new_paths(self, top: Path, count: int) -> list[Path]:
        """Make directories for `count` files, so that no two processes share one."""
        paths = [
            top / f"{i % JOBS}-{i // JOBS // FILES_PER_DIRECTORY}" / str(i)
            for i in range(count)
        ]
        run(["mkdir", "-p", *sorted({path.parent for path in paths})], 0)
        return paths

    def checkpoint(self, top: Path, first_round: bool) -> None:
        size, cap = self.plan.checkpoint_bytes, self.plan.big_cap_seconds
        paths = self.new_paths(top, JOBS)
        self.go_cold()
        dirty_before = dirty_bytes()
        written = self.work("write-fsync", paths, size, cap)
        # When the servers are on this machine, data that is still dirty shows that
        # fsync did not reach the disk. The cost of syncing it is counted too.
        dirty = max(0, dirty_bytes() - dirty_before)
        start, cpu_before = time.monotonic(), cpu_seconds()
        os.sync()
        seconds = written.seconds + time.monotonic() - start
        cpu = written.cpu_seconds + cpu_seconds() - cpu_before
        self.record("write", written.mib_rate, written.capped)
        self.record("write_dirty", dirty / MIB, written.capped)
        self.record("write_synced", written.bytes / MIB / seconds, written.capped)
        self.record("write_cpu", cpu / (written.bytes / GIB), written.capped)

        self.go_cold()
        read = self.work("read", paths, size, cap)
        read.must_match(written)
        self.record("read", read.mib_rate, read.capped)
        self.record("read_cpu", read.cpu_seconds / (read.bytes / GIB), read.capped)

        self.go_cold()
        self.random_read(paths)

        if first_round:
            self.go_cold()
            verified = self.work("verify", paths, size, cap)
            verified.must_match(written)
        self.work("unlink", paths, 0, cap)

    def random_read(self, paths: list[Path]) -> None:
        """One fio job per checkpoint file, each with one read in flight."""
        seconds = self.plan.random_read_seconds
        command = [
            "fio", "--output-format=json", "--readonly", "--thread", "--group_reporting",
            "--rw=randread", "--bs=4k", "--direct=1", "--ioengine=psync",
            "--time_based", f"--runtime={seconds}",
        ]  # fmt: skip
        for i, path in enumerate(paths):
            command += [f"--name=job{i}", "--filename=" + str(path).replace(":", r"\:")]
        output = run(command, seconds)
        result = json.loads(output[output.index("{") :])["jobs"][0]["read"]
        self.record("random_iops", result["iops"])
        self.record("random_p99", result["clat_ns"]["percentile"]["99.000000"] / 1e6)

    def mapped_read(self, top: Path, _first_round: bool) -> None:
        size, cap = self.plan.mmap_bytes, self.plan.big_cap_seconds
        paths = self.new_paths(top, 1)
        written = self.work("write-fsync", paths, size, cap, processes=1)
        self.go_cold()
        read = self.work("mmap", paths, size, cap, processes=1)
        read.must_match(written)
        self.record("mmap", read.mib_rate, read.capped or written.capped)
        self.work("unlink", paths, 0, cap, processes=1)

    def small_files(self, top: Path, _first_round: bool) -> None:
        """No fsync, as when an archive is unpacked. The files stay until the run ends,
        since many systems delete in the background and would disturb the next mount."""
        cap = self.plan.small_cap_seconds
        paths = self.new_paths(top, self.plan.small_files)
        settle(self.plan.settle_seconds)
        written = self.work("write", paths, SMALL_FILE_BYTES, cap)
        self.record("small_create", written.file_rate, written.capped)

        shuffled = random.Random(0).sample(written.paths, written.files)
        self.go_cold()
        read = self.work("verify", shuffled, SMALL_FILE_BYTES, cap)
        read.must_match(written)
        self.record("small_read", read.file_rate, read.capped or written.capped)

        self.go_cold()
        walk = self.work("walk", [top], 0, cap, processes=1)
        walk.must_match(written)
        self.record("stat_walk", walk.file_rate, walk.capped or written.capped)

    def empty_files(self, top: Path, _first_round: bool) -> None:
        cap = self.plan.small_cap_seconds / 2
        paths = self.new_paths(top, self.plan.empty_files)
        settle(self.plan.settle_seconds)
        created = self.work("write", paths, 0, cap)
        self.record("empty_create", created.file_rate, created.capped)
        settle(self.plan.settle_seconds)
        removed = self.work("unlink", created.paths, 0, cap)
        self.record("unlink", removed.file_rate, removed.capped or created.capped)

    def run_round(self, number: int) -> None:
        for workload in (
            self.checkpoint,
            self.mapped_read,
            self.small_files,
            self.empty_files,
        ):
            try:
                workload(self.root / f"{workload.__name__}-{number}", number == 0)
            except Failure as failure:
                self.errors.append(
                    f"{workload.__name__}, round {number + 1}: {failure}"
                )
