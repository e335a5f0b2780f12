"""What the real workloads read and run, made in memory before anything is timed."""

import os
import tarfile
from dataclasses import dataclass
from pathlib import Path

from machine import Command, run

PROGRAMS = Path(__file__).with_name("programs.py")
# The environment for `import torch` is in this many tars, which are unpacked at once.
ENVIRONMENT_PARTS = 4
STEP_SECONDS = 300
# The user's settings could change what Git does.
GIT = ["env", "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1", "git"]


@dataclass(frozen=True)
class Inputs:
    """A folder on tmpfs, in which run.sh has put worker.c's program."""

    folder: Path

    @property
    def worker(self) -> Path:
        return self.folder / "worker"

    @property
    def prefix(self) -> Path:
        """A conda environment with PyTorch."""
        return self.folder / "training"

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def wheels(self) -> Path:
        return self.folder / "wheels"

    @property
    def repository(self) -> Path:
        return self.folder / "repository"

    @property
    def images(self) -> Path:
        return self.folder / "images.tar"

    @property
    def environment_parts(self) -> list[Path]:
        return [self.folder / f"environment-{i}.tar" for i in range(ENVIRONMENT_PARTS)]

    def program(self, *arguments: object) -> Command:
        """The command for a function of programs.py."""
        return [self.python, "-I", PROGRAMS, *map(str, arguments)]

    def make(self, files: int) -> None:
        cache = Path(os.environ["MILLRACE_CACHE"])
        sources = [cache / "conda/training", cache / "wheels"]
        run(["cp", "-a", *sources, self.folder], STEP_SECONDS)
        run(self.program("make-images", self.images, files), STEP_SECONDS)
        self.make_repository(files)
        self.make_environment()

    def make_repository(self, files: int) -> None:
        """One commit, of some of PyTorch's Python files."""
        torch = next(self.prefix.glob("lib/python3.*/site-packages/torch"))
        for source in sorted(torch.rglob("*.py"))[-files:]:
            copy = self.repository / source.relative_to(torch)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source.read_bytes())
        git: Command = [*GIT, "-C", self.repository]
        author = ["-c", "user.name=bench", "-c", "user.email=bench@localhost"]
        run([*git, "init"])
        run([*git, "add", "."])
        run([*git, *author, "commit", "-m", "Add the files"])
        run([*git, "repack", "-ad"])

    def make_environment(self) -> None:
        """The files of the prefix that `import torch` uses, and the links to them.

        A slow peer would take minutes to store the whole prefix.
        """
        used = run(self.program("trace-import"), STEP_SECONDS).splitlines()
        files = {Path(path).resolve() for path in used}
        files = {path for path in files if path.is_relative_to(self.prefix)}
        links = [path for path in self.prefix.rglob("*") if path.is_symlink()]
        members = sorted([*files, *(link for link in links if link.resolve() in files)])
        size = -(-len(members) // ENVIRONMENT_PARTS)
        for number, part in enumerate(self.environment_parts):
            with tarfile.open(part, "w") as tar:
                for path in members[number * size :][:size]:
                    tar.add(path, path.relative_to(self.prefix))
