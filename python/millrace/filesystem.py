"""The fsspec file system ``millrace://PATH``, where PATH is the path in the mount."""

from __future__ import annotations

import os
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from . import _batches, _files


class MillraceFileSystem(LocalFileSystem):  # type: ignore[misc]
    """Files' bytes pass FUSE by. Names, listings, appends and copies go through the mount, as for ``file://``."""

    protocol = "millrace"
    # Otherwise libraries would open the paths themselves.
    local_file = False

    @property
    def fsid(self) -> str:
        return "millrace"

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        return super()._strip_protocol(
            _files.plain_path(path) if isinstance(path, str) else path
        )

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool = True,
        **options: Any,
    ) -> Any:
        if mode not in _files.FLAGS or (mode != "rb" and not autocommit):
            return super()._open(
                path, mode, block_size, autocommit=autocommit, **options
            )
        path = self._strip_protocol(path)
        buffer_size = block_size or _files.BUFFER_BYTES
        if mode == "rb":
            return _files.Reader(path, buffer_size)
        if self.auto_mkdir:
            self.makedirs(self._parent(path), exist_ok=True)
        return _files.Writer(path, "xb" if mode == "xb" else "wb", buffer_size)

    def _range(
        self, path: str, start: int | None, end: int | None
    ) -> tuple[str, int, int | None]:
        """fsspec's bounds are a slice's, and so may count from the end."""
        path = self._strip_protocol(path)
        start = start or 0
        if start < 0 or (end is not None and end < 0):
            start, end, _ = slice(start, end).indices(os.stat(path).st_size)
        return path, start, None if end is None else max(end - start, 0)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        return _batches.read_ranges([self._range(path, start, end)])[0]

    def cat_ranges(
        self,
        paths: list[str],
        starts: list[int | None] | int | None,
        ends: list[int | None] | int | None,
        max_gap: int | None = None,
        on_error: str = "return",
        **options: Any,
    ) -> list[bytes] | list[bytes | Exception]:
        """Reads all the ranges in one batch."""
        starts = starts if isinstance(starts, list) else [starts] * len(paths)
        ends = ends if isinstance(ends, list) else [ends] * len(paths)
        try:
            return _batches.read_ranges(
                self._range(*bounds) for bounds in zip(paths, starts, ends, strict=True)
            )
        except OSError:
            if on_error != "return":
                raise
        # Each error must be told from the ranges that can be read.
        results: list[bytes | Exception] = super().cat_ranges(
            paths, starts, ends, max_gap, on_error, **options
        )
        return results
