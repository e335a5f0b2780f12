"""Watching the machine, and running commands on it."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# How long past its cap a workload may go on before it counts as hung.
GRACE_SECONDS = 40
# How much more than its idle servers a machine may do, and still count as quiet.
QUIET_CORES = 0.2

Command = Sequence[str | Path]


class Failure(Exception):
    """A workload failed, or read wrong data."""


class Timeout(Failure):
    """A command was killed for taking too long."""


def cpu_seconds(with_disk_waits: bool = False) -> float:
    """Busy time of all cores since boot; not idle, or stolen."""
    user, nice, system, _, iowait, irq, softirq = map(
        int, Path("/proc/stat").read_text().split()[1:8]
    )
    ticks = user + nice + system + irq + softirq + (iowait if with_disk_waits else 0)
    return ticks / os.sysconf("SC_CLK_TCK")


def busy_cores(seconds: float) -> float:
    """How many cores are working or waiting for the disk, over the next `seconds`."""
    before = cpu_seconds(with_disk_waits=True)
    time.sleep(seconds)
    return (cpu_seconds(with_disk_waits=True) - before) / seconds


def settle(seconds: float, idle_cores: float = 0) -> None:
    """Give work that the last workload left in the background some time to end."""
    os.sync()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and busy_cores(0.15) > idle_cores + QUIET_CORES:
        pass


def drop_caches() -> None:
    Path("/proc/sys/vm/drop_caches").write_text("3")


def empty_folder(folder: Path) -> None:
    """Many files are deleted at once, since each may wait for the disk to discard it."""
    files = 'find "$0" -xdev -type f -print0 | xargs -0r -P16 -n200 rm'
    subprocess.run(["sh", "-c", files, folder], check=True)
    subprocess.run(["find", folder, "-xdev", "-mindepth", "1", "-delete"], check=True)
    os.sync()


def dirty_bytes() -> int:
    fields = {
        name: size
        for name, size, *_ in map(
            str.split, Path("/proc/meminfo").read_text().splitlines()
        )
    }
    return (int(fields["Dirty:"]) + int(fields["Writeback:"])) * KIB


def run(command: Command, seconds: float = GRACE_SECONDS, stdin: str = "") -> str:
    """Return a command's output. After `seconds`, kill it and its children."""
    pipe = subprocess.PIPE
    child = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    )
    try:
        output, errors = child.communicate(stdin, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Timeout(f"no answer in {seconds:g} s") from None
    finally:
        if child.returncode is None:
            os.killpg(child.pid, signal.SIGKILL)
    if child.returncode != 0:
        lines = errors.strip().splitlines()[-3:]
        raise Failure("; ".join(lines) or f"exit status {child.returncode}")
    return output
