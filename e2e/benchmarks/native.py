"""The Python package beside the mount. native.sh runs this, in a scratch folder.

The pool is one process and the client daemon another. The CPU that counts is the client node's: the daemon's and the
program's. The ways take turns, each on a new daemon that has read another file first, and each figure is a median.
"""

import io
import mmap
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import millrace
import numpy

MIB = 1 << 20
FILE_BYTES = 256 * MIB
FILES = [Path(f"b/{number}") for number in range(4)]
# What those files and one more take with their parity, and room for the shard logs.
KEPT_BYTES = (len(FILES) + 1) * FILE_BYTES * 3 // 2 + 256 * MIB
CALL_BYTES = 64 * MIB
BLOCK_BYTES = 4096
BATCH = 512
RANKS = 2
ROUNDS = int(os.environ.get("ROUNDS", "5"))
METRICS = "127.0.0.1:9100"


@contextmanager
def daemon(mount: str, *arguments: str) -> Iterator[int]:
    command = [os.environ["MILLRACE"], *arguments, mount, "--state", "pool"]
    with (
        open("log", "a") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not os.path.ismount(mount):
                assert process.poll() is None, Path("log").read_text()
                time.sleep(0.05)
            yield process.pid
        finally:
            process.terminate()


@contextmanager
def client() -> Iterator[int]:
    with daemon("b", "mount", "--metrics-address", METRICS) as pid:
        if os.path.exists("b/warm"):
            Path("b/warm").read_bytes()
            millrace.read_files(["b/warm"])
        yield pid


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def fuse_requests() -> float:
    with urllib.request.urlopen(f"http://{METRICS}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return sum(
        float(line.split()[-1])
        for line in lines
        if line.startswith("millrace_fuse_requests_total")
    )


def disk_seconds() -> float:
    """How long the disk under the drives has had requests in flight. It is zero if they are in memory."""
    device = os.stat(".").st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    return int(counters.read_text().split()[9]) / 1000 if counters.exists() else 0


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    requests: float
    disk_seconds: float

    @staticmethod
    def of(work: Callable[[], object], pid: int) -> "Cost":
        requests = fuse_requests()
        cpu = cpu_seconds(pid) + time.process_time()
        disk = disk_seconds()
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        return Cost(
            seconds,
            cpu_seconds(pid) + time.process_time() - cpu,
            fuse_requests() - requests,
            disk_seconds() - disk,
        )

    @staticmethod
    def median(costs: list["Cost"]) -> "Cost":
        return Cost(
            *(
                statistics.median(getattr(cost, name) for cost in costs)
                for name in Cost.__annotations__
            )
        )


def compare(ways: dict[str, Callable[[], object]]) -> dict[str, Cost]:
    costs: dict[str, list[Cost]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, work in ways.items():
            with client() as pid:
                costs[name].append(Cost.of(work, pid))
    return {name: Cost.median(each) for name, each in costs.items()}


def check(buffer: Any, offset: int) -> None:
    """Each word of a file is its own offset."""
    assert int.from_bytes(buffer[:8], "little") == offset
    assert int.from_bytes(buffer[-8:], "little") == offset + len(buffer) - 8


def reads() -> None:
    buffer = memoryview(numpy.ones(CALL_BYTES, "uint8").data)

    def read_all(open_file: Callable[[Path], Any]) -> None:
        for path in FILES:
            with open_file(path) as file:
                for offset in range(0, FILE_BYTES, CALL_BYTES):
                    assert file.readinto(buffer) == CALL_BYTES
                    check(buffer, offset)

    def second_reader(path: Path) -> Any:
        with open(path, "rb"):
            return io.FileIO(path)

    costs = compare(
        {
            "native": lambda: read_all(millrace.open),
            "FUSE, past the page cache": lambda: read_all(io.FileIO),
            "FUSE, through the page cache": lambda: read_all(second_reader),
        }
    )
    gibibytes = len(FILES) * FILE_BYTES / (1 << 30)
    for name, cost in costs.items():
        print(
            f"read, {name}: {1024 * gibibytes / cost.seconds:.0f} MiB/s, {cost.cpu_seconds / gibibytes:.2f} CPU s for"
            f" a GiB (native takes {costs['native'].cpu_seconds / cost.cpu_seconds:.0%} of that),"
            f" {cost.requests / len(FILES):.0f} FUSE requests for 256 MiB"
        )


def random_reads() -> None:
    chance = random.Random(0)
    blocks = FILE_BYTES // BLOCK_BYTES
    batches = [
        [
            (chance.choice(FILES), chance.randrange(blocks) * BLOCK_BYTES)
            for _ in range(BATCH)
        ]
        for _ in range(30)
    ]
    memory = memoryview(mmap.mmap(-1, BATCH * BLOCK_BYTES))
    buffers = [
        memory[start : start + BLOCK_BYTES]
        for start in range(0, len(memory), BLOCK_BYTES)
    ]

    def run(
        open_file: Callable[[Path], Any],
        read: Callable[[list[tuple[Any, int, Any]]], object],
    ) -> None:
        files = {path: open_file(path) for path in FILES}
        for batch in batches:
            ranges = [
                (files[path], offset, buffer)
                for (path, offset), buffer in zip(batch, buffers, strict=True)
            ]
            read(ranges)
            for _, offset, buffer in ranges[::64]:
                check(buffer, offset)
        for file in files.values():
            file.close()

    def direct(path: Path) -> Any:
        return io.FileIO(os.open(path, os.O_RDONLY | os.O_DIRECT))

    def in_turn(ranges: list[tuple[Any, int, Any]]) -> None:
        for file, offset, buffer in ranges:
            os.preadv(file.fileno(), [buffer], offset)

    with ThreadPoolExecutor(32) as threads:

        def in_threads(ranges: list[tuple[Any, int, Any]]) -> None:
            list(threads.map(in_turn, (ranges[first::32] for first in range(32))))

        costs = compare(
            {
                "native": lambda: run(millrace.open, millrace.read_into),
                "FUSE, one thread": lambda: run(direct, in_turn),
                "FUSE, 32 threads": lambda: run(direct, in_threads),
            }
        )
    for name, cost in costs.items():
        print(
            f"4 KiB random reads in batches of {BATCH}, {name}: {len(batches) * BATCH / cost.seconds:.0f} a second"
            f" (native makes {cost.seconds / costs['native'].seconds:.1f} times as many)"
        )


def await_deletions() -> None:
    """Waits until the drives have only the files that the reads use, so that no step pays for an earlier one."""
    usage = ["du", "--summarize", "--block-size=1", "pool/drives"]
    while (
        int(subprocess.run(usage, capture_output=True, check=False).stdout.split()[0])
        > KEPT_BYTES
    ):
        time.sleep(0.2)


def checkpoint_rank(rank: int, pid: int) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from millrace.checkpoint import StorageReader, StorageWriter
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{os.getcwd()}/ranks", rank=rank, world_size=RANKS
    )
    mesh = init_device_mesh("cpu", (RANKS,))
    state = {
        f"layer{n}": distribute_tensor(torch.rand(4096, 1024), mesh, [Shard(0)])
        for n in range(48)
    }
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}

    def timed(call: Callable[..., object], target: object, **storage: object) -> Cost:
        dist.barrier()
        own_cpu = time.process_time()
        cost = Cost.of(lambda: (call(target, **storage), dist.barrier()), pid)
        others = torch.tensor(time.process_time() - own_cpu if rank else 0.0)
        dist.all_reduce(others)
        return replace(cost, cpu_seconds=cost.cpu_seconds + others.item())

    pairs = {
        "native": (StorageWriter, StorageReader),
        "stock": (dcp.FileSystemWriter, dcp.FileSystemReader),
    }
    costs: dict[tuple[str, str], list[Cost]] = {}
    for number in range(ROUNDS):
        for name, (writer, reader) in pairs.items():
            folder = f"b/{name}-{number}"
            costs.setdefault(("save", name), []).append(
                timed(dcp.save, state, storage_writer=writer(folder))
            )
            for tensor in loaded.values():
                tensor.zero_()
            costs.setdefault(("load", name), []).append(
                timed(dcp.load, loaded, storage_reader=reader(folder))
            )
            assert all(
                torch.equal(loaded[key].to_local(), state[key].to_local())
                for key in state
            )
            if rank == 0:
                shutil.rmtree(folder)
            await_deletions()
    for step in ("save", "load") if rank == 0 else ():
        native, stock = (Cost.median(costs[step, name]) for name in pairs)
        print(
            f"{step} of 768 MiB by {RANKS} ranks: {native.seconds:.2f} s and {native.cpu_seconds:.2f} CPU s; stock,"
            f" {stock.seconds:.2f} s and {stock.cpu_seconds:.2f} CPU s; native takes"
            f" {native.seconds / stock.seconds:.0%} of the time and {native.cpu_seconds / stock.cpu_seconds:.0%} of the CPU;"
            f" the disk is busy for {native.disk_seconds:.2f} s and {stock.disk_seconds:.2f} s"
        )
    dist.destroy_process_group()


def checkpoint() -> None:
    import torch.multiprocessing

    with client() as pid:
        torch.multiprocessing.spawn(checkpoint_rank, (pid,), nprocs=RANKS)


def main(chosen: list[str]) -> None:
    rows = {"reads": reads, "random": random_reads, "checkpoint": checkpoint}
    with daemon("a", "local", "--mount"):
        with client():
            words = numpy.arange(0, FILE_BYTES, 8, dtype="<u8")
            for path in [*FILES, Path("b/warm")]:
                path.write_bytes(words.data)
        for row in chosen or rows:
            rows[row]()


if __name__ == "__main__":
    main(sys.argv[1:])
