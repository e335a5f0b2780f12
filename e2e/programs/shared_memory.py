"""Programs that share a file through mappings, for two ranks that may be on different mounts.

shared_memory.py FOLDER prepare
shared_memory.py FOLDER rank 0|1    prints the commits that SQLite and LMDB reported, after filling its rows
shared_memory.py FOLDER check       prints the commits that they kept, after checking every row
"""

import contextlib
import sqlite3
import sys
import time
from pathlib import Path

import lmdb
import numpy as np

COMMITS = 20
# Rows that are not whole pages, and most of whose bytes do not change from what was there before.
SHAPE = (301, 77)


def meet(folder: Path, rank: int, place: str) -> None:
    (folder / f"{place}-{rank}").touch()
    while not (folder / f"{place}-{1 - rank}").exists():
        time.sleep(0.02)


def rows(folder: Path, mode: str) -> np.memmap:
    return np.memmap(folder / "rows", dtype=np.float32, mode=mode, shape=SHAPE)


def open_sqlite(folder: Path) -> sqlite3.Connection:
    return sqlite3.connect(folder / "runs.db", timeout=120, isolation_level=None)


def prepare(folder: Path) -> None:
    folder.mkdir()
    with contextlib.closing(open_sqlite(folder)) as database:
        database.executescript("pragma journal_mode=wal; create table runs(rank, step)")
    lmdb.open(str(folder / "lmdb")).close()
    array = rows(folder, "w+")
    array[:] = -1
    array.flush()


def commit_to_sqlite(folder: Path, rank: int) -> int:
    reported = 0
    with contextlib.closing(open_sqlite(folder)) as database:
        meet(folder, rank, "sqlite-opened")
        with contextlib.suppress(sqlite3.OperationalError):
            for step in range(COMMITS):
                database.execute("insert into runs values(?, ?)", (rank, step))
                reported += 1
        meet(folder, rank, "sqlite-done")
    return reported


def commit_to_lmdb(folder: Path, rank: int) -> int:
    environment = None
    with contextlib.suppress(lmdb.Error):
        environment = lmdb.open(str(folder / "lmdb"))
    meet(folder, rank, "lmdb-opened")
    steps = range(COMMITS if environment else 0)
    for step in steps:
        with environment.begin(write=True) as transaction:
            transaction.put(f"{rank} {step}".encode(), b"")
    meet(folder, rank, "lmdb-done")
    return len(steps)


def run(folder: Path, rank: int) -> None:
    array = rows(folder, "r+")
    array[rank::2] = np.arange(SHAPE[0])[rank::2, None]
    meet(folder, rank, "filled")
    array.flush()
    print(commit_to_sqlite(folder, rank), commit_to_lmdb(folder, rank))


def check(folder: Path) -> None:
    assert (rows(folder, "r") == np.arange(SHAPE[0])[:, None]).all(), "rows were lost"
    with contextlib.closing(open_sqlite(folder)) as database:
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)
        (kept,) = database.execute("select count(*) from runs").fetchone()
    print(kept, lmdb.open(str(folder / "lmdb")).stat()["entries"])


match sys.argv[1:]:
    case [folder, "prepare"]:
        prepare(Path(folder))
    case [folder, "rank", rank]:
        run(Path(folder), int(rank))
    case [folder, "check"]:
        check(Path(folder))
    case _:
        sys.exit(__doc__)
