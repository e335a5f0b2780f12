"""Reads of many ranges or files at once. All of a batch is in flight together, with the GIL released."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from . import _native
from ._files import Path, Reader, plain_path, read_within
from ._open_files import Allowance

if TYPE_CHECKING:
    from typing_extensions import Buffer

Source = Path | Reader
Wanted = TypeVar("Wanted")
Result = TypeVar("Result")

_ONE_FILE = (str, bytes, os.PathLike, io.IOBase)


def _in_runs(
    ranges: Iterable[tuple[Source, int, Wanted]],
    read: Callable[[list[tuple[_native.Descriptor, int, Wanted]]], list[Result]],
) -> list[Result]:
    """Cuts a batch into runs, each of as many paths as may be open together."""
    results: list[Result] = []
    run: list[tuple[Source, int, Wanted]] = []
    paths: dict[Source, str] = {}

    def finish_run() -> None:
        opened = dict(zip(paths, _native.open_all(list(paths.values())), strict=True))
        try:
            results.extend(
                read(
                    [
                        (_descriptor(source, opened), offset, wanted)
                        for source, offset, wanted in run
                    ]
                )
            )
        finally:
            for descriptor in opened.values():
                descriptor.close()
        run.clear()
        paths.clear()

    with Allowance() as allowance:
        most_paths = 0
        for each in ranges:
            source, offset, wanted = _checked(each)
            if not isinstance(source, Reader) and source not in paths:
                if len(paths) == most_paths:
                    if paths:
                        finish_run()
                    most_paths = allowance.renew()
                paths[source] = plain_path(source)
            run.append((source, offset, wanted))
        finish_run()
    return results


def _checked(each: tuple[Source, int, Wanted]) -> tuple[Source, int, Wanted]:
    if not isinstance(each, tuple) and isinstance(each, _ONE_FILE):
        raise TypeError("give a list of ranges, each a tuple, and not one range")
    source, offset, wanted = each
    if offset < 0:
        raise ValueError(f"an offset must not be negative, and one is {offset}")
    if isinstance(source, io.IOBase) and not isinstance(source, Reader):
        raise TypeError(
            "a file must be a path, or be opened to read with millrace.open"
        )
    return source, offset, wanted


def _descriptor(
    source: Source, opened: dict[Source, _native.Descriptor]
) -> _native.Descriptor:
    return source.descriptor if isinstance(source, Reader) else opened[source]


def read_into(ranges: Iterable[tuple[Source, int, Buffer]]) -> list[int]:
    """Fills the buffer of each ``(file, offset, buffer)``, and returns how many bytes each got.

    A file is a path or a ``Reader``. A buffer is anything writable and contiguous, such as a ``bytearray`` or a NumPy
    array. A count is less than its buffer's size only where the file ends. After an error, no buffer is to be trusted.
    """
    return _in_runs(ranges, _native.read_into)


def read_ranges(ranges: Iterable[tuple[Source, int, int | None]]) -> list[bytes]:
    """Reads each ``(file, offset, length)``. A length of ``None`` means the rest of the file."""
    return _in_runs(ranges, read_within)


def read_files(files: Iterable[Source]) -> list[bytes]:
    """Reads whole files."""
    if isinstance(files, _ONE_FILE):
        raise TypeError("give a list of files, and not one file")
    return read_ranges((file, 0, None) for file in files)
