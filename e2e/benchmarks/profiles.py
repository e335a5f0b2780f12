"""Sampling the whole machine with `perf`, to say where a step's time goes."""

import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from machine import Failure, run
from results import Profile

SAMPLES_PER_SECOND = 1999
HOTTEST = 3
IDLE, PROGRAM, CLIENTS, STORAGE, ETCD, KERNEL = PARTS = (
    "Idle",
    "The program",
    "Clients",
    "Storage daemon",
    "etcd",
    "Kernel threads",
)


def part_of(pid: int) -> str:
    """Which part a process belongs to. Only the step's own programs have ended by now."""
    if pid == 0:
        return IDLE
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return PROGRAM
    match words:
        case [b""]:
            return KERNEL
        case [b"etcd", *_]:
            return ETCD
        case [_, b"mount", *_]:
            return CLIENTS
        case [_, b"storage" | b"local", *_]:
            return STORAGE
    return PROGRAM


def short_name(symbol: str) -> str:
    """A function's name, with the module or type that it is in."""
    parts = [part for part in symbol.split("::") if part.isidentifier()]
    return "::".join(parts[-2:]) or symbol


def summarise(recording: Path) -> Profile:
    samples: list[tuple[int, str]] = []
    script = run(["perf", "script", "-i", recording, "-F", "pid,ip,sym"])
    for line in script.splitlines():
        pid, _, symbol = line.split(maxsplit=2)
        samples.append((int(pid), symbol))

    parts = {pid: part_of(pid) for pid, _ in samples}
    by_part = Counter(parts[pid] for pid, _ in samples)
    by_symbol = Counter(
        short_name(symbol)
        for pid, symbol in samples
        if parts[pid] != IDLE and symbol != "[unknown]"
    )
    return Profile(
        shares={part: by_part[part] / len(samples) for part in PARTS},
        hottest={name: n / len(samples) for name, n in by_symbol.most_common(HOTTEST)},
    )


@contextmanager
def profiled(keep: Callable[[Profile], None]) -> Iterator[None]:
    """Sample all cores during the block, and pass the result to `keep`."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        recording = Path(folder, "perf.data")
        command = [
            "perf", "record", "--quiet", "--all-cpus", "--event=cpu-clock", "--no-buildid",
            f"--freq={SAMPLES_PER_SECOND}", f"--output={recording}",
        ]  # fmt: skip
        # perf starts its command once it is sampling, and stops when that ends.
        waiter = ["sh", "-c", "echo; read -r _ || true"]
        pipe = subprocess.PIPE
        with subprocess.Popen([*command, *waiter], stdin=pipe, stdout=pipe) as perf:
            if not (perf.stdout and perf.stdout.readline()):
                raise Failure("perf cannot sample this machine")
            yield
        keep(summarise(recording))
