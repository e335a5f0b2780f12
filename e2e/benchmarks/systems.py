"""The file systems that are compared, and control of one that peers.sh runs."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from machine import Failure, busy_cores, run, settle

PEERS_SCRIPT = Path(__file__).with_name("peers.sh")
SCRIPT_SECONDS = 180

# The counts that the report shows, and the metrics that are summed to give them.
COUNTS = {
    "FUSE requests": "millrace_fuse_requests_total",
    "Round trips": "millrace_metadata_requests_total",
    "Drive flushes": "millrace_target_flushes_total",
    "Engine commits": "millrace_engine_commit_seconds_count",
}


class Kind(Enum):
    MILLRACE = auto()
    PEER = auto()
    # It shows the disk's limit, and is no peer.
    PLAIN = auto()


@dataclass(frozen=True)
class System:
    name: str
    kind: Kind
    label: str
    # A command that prints a peer's version.
    version_command: str | None = None
    runs_big_files: bool = True

    def versioned_label(self) -> str:
        if not self.version_command:
            return self.label
        output = run(["sh", "-c", f"{self.version_command} 2>&1"])
        found = re.search(r"\d+(\.\d+)+", output)
        return f"{self.label} {found[0]}" if found else self.label


# In the order in which they run. The plain folder is next to the pool on etcd, whose
# writes are held to its rate. Slow peers come last, and get the time that others leave.
SYSTEMS = {
    system.name: system
    for system in [
        System("local", Kind.PLAIN, "A plain folder"),
        System("etcd", Kind.MILLRACE, "Millrace on etcd"),
        System("embedded", Kind.MILLRACE, "Millrace, embedded"),
        System("relaxed", Kind.MILLRACE, "Millrace, relaxed", runs_big_files=False),
        System("moosefs", Kind.PEER, "MooseFS", "mfsmaster -v"),
        System("juicefs", Kind.PEER, "JuiceFS", "juicefs version"),
        System("cephfs", Kind.PEER, "CephFS", "ceph-fuse --version"),
        System("seaweedfs", Kind.PEER, "SeaweedFS", "weed version"),
        System("glusterfs", Kind.PEER, "GlusterFS", "glusterfs --version"),
    ]
}


class Instance:
    """A system with its two mounts. Only child processes touch those, since one may hang."""

    def __init__(self, system: System, state: Path) -> None:
        self.system = system
        self.state = state
        self.first = state / "a"
        self.second = state / "b"
        self.idle_cores = 0.0

    def script(self, verb: str) -> str:
        return run([PEERS_SCRIPT, verb, self.system.name, self.state], SCRIPT_SECONDS)

    def start(self, settle_seconds: float) -> None:
        self.script("up")
        settle(settle_seconds)
        self.idle_cores = busy_cores(1)

    def remount(self) -> None:
        self.script("remount")

    def answers(self) -> bool:
        """Whether both mounts still have the file that peers.sh stored."""
        try:
            run(["cmp", self.first / ".probe", self.second / ".probe"], 10)
        except Failure:
            return False
        return True

    def counts(self) -> dict[str, float]:
        """Millrace's totals so far. A metric that it does not export is left out."""
        if self.system.kind != Kind.MILLRACE:
            return {}
        text = self.script("metrics")
        totals = {}
        for name, metric in COUNTS.items():
            values = re.findall(rf"^{metric}(?:{{.*}})? (\S+)$", text, re.MULTILINE)
            if values:
                totals[name] = sum(map(float, values))
        return totals

    def stop(self, logs: Path, spent: Path) -> None:
        """End its processes, copy its logs to `logs`, and move its data into `spent`."""
        if not self.state.exists():
            return
        self.script("down")
        shutil.copytree(self.state / "logs", logs, dirs_exist_ok=True)
        self.state.rename(tempfile.mkdtemp(dir=spent))
        os.sync()
