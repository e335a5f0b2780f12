"""Runs the same workloads on each mount in turn, starting with a different one in each round.

CPU time is the whole machine's, so keep it quiet. A failure or wrong data makes the exit status 1.
"""

import argparse
import os
import sys
from pathlib import Path

from machine import busy_cores
from report import chart, table
from workloads import FULL, QUICK, Target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", type=Path, required=True, help="worker.c, compiled")
    parser.add_argument(
        "--chart", type=Path, required=True, help="the SVG file to write"
    )
    parser.add_argument(
        "--quick", action="store_true", help="use small sizes and short caps"
    )
    parser.add_argument(
        "mounts", type=Path, nargs="+", help="each is named for its file system"
    )
    arguments = parser.parse_args()
    plan = QUICK if arguments.quick else FULL
    targets = [
        Target(mount.name, mount, plan, arguments.worker) for mount in arguments.mounts
    ]
    busy = busy_cores(1)
    for number in range(plan.rounds):
        first = number % len(targets)
        for target in targets[first:] + targets[:first]:
            print(f"round {number + 1}: {target.name}", file=sys.stderr)
            target.run_round(number)
    print(table(targets))
    print(f"\nMedians of {plan.rounds} rounds; † was cut short by a time cap.")
    print(
        f"Linux {os.uname().release}; {busy:.2f} of {os.cpu_count()} cores were busy beforehand."
    )
    arguments.chart.write_text(chart(targets))
    errors = [
        f"FAILED {target.name}: {error}"
        for target in targets
        for error in target.errors
    ]
    print(*errors, sep="\n")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
