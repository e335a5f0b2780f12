"""Watching the machine, and running commands on it."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
GRACE_SECONDS = 60  # how long past its cap a workload may hang before it is killed
QUIET_CORES = (
    0.35  # a machine less busy than this counts as quiet; idle servers use some
)


class Failure(Exception):
    """A workload failed, hung, or read wrong data."""


def cpu_seconds() -> float:
    """Busy time of all cores since boot; not idle, waiting for disk, or stolen."""
    user, nice, system, _, _, irq, softirq = map(
        int, Path("/proc/stat").read_text().split()[1:8]
    )
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def busy_cores(seconds: float) -> float:
    before = cpu_seconds()
    time.sleep(seconds)
    return (cpu_seconds() - before) / seconds


def settle(seconds: float) -> None:
    """Give work that the last workload left in the background some time to end."""
    os.sync()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and busy_cores(0.2) > QUIET_CORES:
        pass


def dirty_bytes() -> int:
    fields = {
        name: size
        for name, size, *_ in map(
            str.split, Path("/proc/meminfo").read_text().splitlines()
        )
    }
    return (int(fields["Dirty:"]) + int(fields["Writeback:"])) * KIB


def run(command: Sequence[str | Path], cap_seconds: float, stdin: str = "") -> str:
    """Return a command's output. If it hangs, kill it and its children."""
    pipe = subprocess.PIPE
    child = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    )
    try:
        output, errors = child.communicate(stdin, timeout=cap_seconds + GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        raise Failure(f"no answer {GRACE_SECONDS} s after the time cap") from None
    finally:
        if child.returncode is None:
            os.killpg(child.pid, signal.SIGKILL)
    if child.returncode != 0:
        raise Failure(
            errors.strip().partition("\n")[0] or f"exit status {child.returncode}"
        )
    return output
