"""Runs the same workloads on each system, and reports. run.sh starts it.

These variables shape a run:

    SYSTEMS   the systems to run, of those in systems.py; by default all
    ROWS      the steps or groups to run, of those in rows.py; by default all
    RESULTS   the file to add the results to; by default a new one
    MINUTES   when the run should end; peers leave out later rounds to keep to it
    QUICK     if set, one round at small sizes

Only one system runs at a time, so no system's idle servers or deferred work are charged
to another. The price is that rounds are not interleaved, so a machine whose speed drifts
favours some systems. Deleting the systems' data can take minutes, so that is left until
the report is out, unless the disk runs short.

CPU time is the whole machine's, so keep it quiet. A failure or wrong data is recorded,
the run goes on, and the exit status is 1.
"""

import os
import shutil
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import report
from inputs import Inputs
from machine import GIB, Failure, Timeout, busy_cores, empty_folder, run
from profiles import profiled
from results import Outcome, Profile, Profiled, Results, Run, Started, append
from rows import NEEDS, STEPS, Group, profiled_steps, with_needs
from systems import SYSTEMS, Instance, Kind, System
from workloads import FULL, QUICK, Plan, Round

DEFAULT_MINUTES = 22
# More than any one system stores.
ROOM_BYTES = 12 * GIB
BEGAN = time.monotonic()


def log(message: str) -> None:
    minutes, seconds = divmod(round(time.monotonic() - BEGAN), 60)
    print(f"{minutes:2}:{seconds:02} {message}", file=sys.stderr)


def chosen(variable: str, known: list[str]) -> list[str]:
    """The names that a variable gives, or else all of them."""
    names = os.environ.get(variable, "").replace(",", " ").split()
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"{variable} cannot have {unknown[0]}; choose from: {' '.join(known)}")
    return [name for name in known if name in names or not names]


@dataclass(frozen=True)
class Bench:
    plan: Plan
    inputs: Inputs
    # The folders for the state of the system that is up, and of those that have stopped.
    states: Path
    spent: Path
    results: Path

    def record(self, outcome: Outcome) -> None:
        append(self.results, outcome)
        figures = ", ".join(f"{value:.4g}" for value in outcome.values.values())
        log(f"{outcome.system} {outcome.step}: {outcome.error or figures or 'done'}")

    def start(self, instance: Instance) -> None:
        """Start it with no data, in place of any earlier instance."""
        self.stop(instance)
        if shutil.disk_usage(self.spent).free < ROOM_BYTES:
            empty_folder(self.spent)
        instance.start(self.plan.settle_seconds)
        system = instance.system
        label = system.versioned_label()
        append(self.results, Started(system.name, label, instance.idle_cores))
        log(f"{label} is up")

    def stop(self, instance: Instance) -> None:
        logs = self.results.with_suffix(".logs") / instance.system.name
        instance.stop(logs, self.spent)

    def run_round(self, instance: Instance, number: int, steps: list[str]) -> float:
        """Return the seconds that it took, less those of the real work.

        A step that hangs is removed from `steps`, and the system is started afresh.
        """
        current = Round(instance, self.plan, self.inputs, number)
        seconds = 0.0
        for step in list(steps):
            if step in NEEDS and NEEDS[step] not in current.usable:
                continue
            start = time.monotonic()
            try:
                self.record(current.run_step(step))
            except (Failure, ArithmeticError, LookupError, ValueError) as error:
                message = str(error) if isinstance(error, Failure) else repr(error)
                self.record(Outcome(instance.system.name, step, error=message))
                if isinstance(error, Timeout) or not instance.answers():
                    steps.remove(step)
                    self.start(instance)
                    current = Round(instance, self.plan, self.inputs, number)
                    continue
            if STEPS[step] != Group.REAL_WORK:
                seconds += time.monotonic() - start
        return seconds

    def run_profiles(self, instance: Instance, steps: list[str]) -> None:
        """Sampling slows the work, so it has a round of its own, of some of the steps."""
        system = instance.system.name

        def keep(step: str, profile: Profile) -> None:
            append(self.results, Profiled(system, step, profile))

        current = Round(instance, self.plan, self.inputs, self.plan.rounds)
        for step in profiled_steps(system):
            if step in steps and (step not in NEEDS or NEEDS[step] in current.usable):
                current.observer = partial(profiled, partial(keep, step))
                current.run_step(step)

    def run_system(self, system: System, steps: list[str], deadline: float) -> None:
        """A peer does the real work once, and begins no later round that would end late."""
        if not system.runs_big_files:
            steps = [step for step in steps if STEPS[step] != Group.BIG_FILES]
        if not steps:
            return
        instance = Instance(system, self.states / system.name)
        try:
            self.start(instance)
            remaining = list(steps)
            for number in range(self.plan.rounds):
                seconds = self.run_round(instance, number, remaining)
                if system.kind == Kind.PEER:
                    remaining = [s for s in remaining if STEPS[s] != Group.REAL_WORK]
                    if time.monotonic() + seconds > deadline:
                        break
            if system.kind == Kind.MILLRACE:
                self.run_profiles(instance, remaining)
            # This replaces an earlier run's failure to start.
            self.record(Outcome(system.name, "setup"))
        except (Failure, OSError) as error:
            self.record(Outcome(system.name, "setup", error=str(error)))
        try:
            self.stop(instance)
        except (Failure, OSError) as error:
            self.record(Outcome(system.name, "setup", error=str(error)))


def describe_run(plan: Plan) -> Run:
    version = run([os.environ["MILLRACE"], "--version"]).split()[-1]
    sizes = " at small sizes" if plan == QUICK else ""
    description = (
        f"Millrace {version} ran{sizes} on Linux {os.uname().release}, "
        f"where {busy_cores(1):.2f} of {os.cpu_count()} cores were busy beforehand."
    )
    return Run(description, plan.rounds)


def main(work: Path) -> int:
    systems = [SYSTEMS[name] for name in chosen("SYSTEMS", list(SYSTEMS))]
    groups = [group.name.lower() for group in Group]
    steps = with_needs(chosen("ROWS", [*groups, *STEPS]))
    end = BEGAN + 60 * float(os.environ.get("MINUTES") or DEFAULT_MINUTES)
    plan = QUICK if os.environ.get("QUICK") else FULL
    default = time.strftime("bench/%Y%m%d-%H%M%S.jsonl")
    results = Path(
        os.environ.get("RESULTS") or Path(os.environ["MILLRACE_CACHE"], default)
    )

    results.parent.mkdir(parents=True, exist_ok=True)
    append(results, describe_run(plan))
    log(f"the results go to {results}")
    bench = Bench(
        plan, Inputs(work / "inputs"), work / "systems", work / "spent", results
    )
    if any(STEPS[step] == Group.REAL_WORK for step in steps):
        bench.inputs.make(plan.real_files)
    for number, system in enumerate(systems):
        now = time.monotonic()
        bench.run_system(system, steps, now + (end - now) / (len(systems) - number))

    report.publish(results)
    log("deleting the systems' data")
    empty_folder(bench.spent)
    return 1 if Results(results).errors() else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
