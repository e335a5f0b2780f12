"""File objects."""

from __future__ import annotations

import errno
import io
import operator
import os
from typing import TYPE_CHECKING, Literal, SupportsIndex, overload

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Buffer

Path = str | os.PathLike[str]

SCHEME = "millrace://"
# Each call that a buffer does not absorb is a round trip to the daemon, which moves up to this much in one request.
BUFFER_BYTES = 1 << 20
FLAGS = {
    "rb": os.O_RDONLY,
    "wb": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "xb": os.O_WRONLY | os.O_CREAT | os.O_EXCL,
}


def plain_path(path: Path) -> str:
    """The path that a ``millrace://`` URL stands for, which is always absolute. Any other path stays as it is."""
    path = os.fsdecode(path)
    return (
        "/" + path.removeprefix(SCHEME).lstrip("/") if path.startswith(SCHEME) else path
    )


def _open_at_once(path: str, flags: int) -> int:
    """Does not wait for the other end of a pipe. It does wait for another process to give up its lease on a file."""
    try:
        return os.open(path, flags | os.O_NONBLOCK, 0o666)
    except BlockingIOError:
        return os.open(path, flags, 0o666)


def size_of(descriptor: _native.Descriptor) -> int:
    return os.fstat(descriptor.fileno()).st_size


def read_within(
    ranges: list[tuple[_native.Descriptor, int, int | None]],
) -> list[bytes]:
    """Reads each ``(file, offset, length)`` as far as its file goes. A length of ``None`` means the rest."""
    sizes = {
        descriptor: size_of(descriptor)
        for descriptor in {descriptor for descriptor, _, _ in ranges}
    }
    within = []
    for descriptor, offset, length in ranges:
        if length is not None and length < 0:
            raise ValueError(
                f"a length must not be negative, and one is {length}: use None for the rest of a file"
            )
        rest = max(sizes[descriptor] - offset, 0)
        within.append(
            (descriptor, offset, rest if length is None else min(length, rest))
        )

    results = _native.read_bytes(within)
    for number, (descriptor, offset, length) in enumerate(ranges):
        # A file in /proc has bytes but no size.
        if sizes[descriptor] == 0 and not descriptor.is_native():
            data = b""
            while length is None or len(data) < length:
                if not (
                    more := os.pread(
                        descriptor.fileno(), BUFFER_BYTES, offset + len(data)
                    )
                ):
                    break
                data += more
            results[number] = data[:length]
    return results


class Raw(io.RawIOBase):
    """An unbuffered file.

    A reader's position is its own, so a forked child does not move its parent's. A writer's is its descriptor's, since
    some libraries write through ``fileno()``.
    """

    def __init__(self, path: Path, mode: str, buffer_size: int = BUFFER_BYTES) -> None:
        self.name = plain_path(path)
        self.mode = mode
        self._position = 0
        try:
            # Before the open, which may empty the file.
            if operator.index(buffer_size) <= 0:
                raise ValueError(f"buffer_size must be positive, and is {buffer_size}")
            self.descriptor = _native.Descriptor(_open_at_once(self.name, FLAGS[mode]))
        except BaseException as error:
            super().close()
            if isinstance(error, OSError):
                error.filename = self.name
            raise
        if self.writable():
            # These must have no Python frame. A signal could raise in one after the call had had its effect, and the
            # buffer would then make the call again.
            vars(self).update(write=self.descriptor.write, seek=self.descriptor.seek)

    def readable(self) -> bool:
        return self.mode == "rb"

    def writable(self) -> bool:
        return self.mode != "rb"

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.descriptor.fileno()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence != os.SEEK_SET:
            offset = os.lseek(self.fileno(), offset, whence)
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = offset
        return offset

    def readinto(self, buffer: Buffer, /) -> int:
        (count,) = _native.read_into([(self.descriptor, self._position, buffer)])
        self._position += count
        return count

    def readall(self) -> bytes:
        (data,) = read_within([(self.descriptor, self._position, None)])
        self._position += len(data)
        return data

    def truncate(self, size: int | None = None, /) -> int:
        size = self.tell() if size is None else size
        os.ftruncate(self.fileno(), size)
        return size

    def close(self) -> None:
        if not self.closed:
            try:
                super().close()
            finally:
                # Even after a signal, since a second close would do nothing and report success.
                self.descriptor.close()


class Reader(io.BufferedReader):
    """A file that is open to read. Batches accept it in place of its path, which saves opening the file again."""

    def __init__(self, path: Path, buffer_size: int = BUFFER_BYTES) -> None:
        raw = Raw(path, "rb", buffer_size)
        super().__init__(raw, buffer_size)
        self.descriptor = raw.descriptor
        self._arguments = (os.path.abspath(raw.name), buffer_size)

    def __reduce__(self) -> tuple[object, ...]:
        """Another process opens the path again, as a spawned DataLoader worker must."""
        return Reader, self._arguments, {"position": self.tell()}

    def __setstate__(self, state: dict[str, int]) -> None:
        self.seek(state["position"])

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> tuple[object, ...]:
        return self.__reduce__()

    @property
    def size(self) -> int:
        return size_of(self.descriptor)


class Writer(io.BufferedWriter):
    """A file that is open to write. As on the mount, its bytes are durable once it is closed or synced."""

    def __init__(
        self,
        path: Path,
        mode: Literal["wb", "xb"] = "wb",
        buffer_size: int = BUFFER_BYTES,
    ) -> None:
        super().__init__(Raw(path, mode, buffer_size), buffer_size)

    def fileno(self) -> int:
        """Flushes first, since libraries pass the number to ``os.fsync`` without doing so."""
        self.flush()
        return super().fileno()


@overload
def open(
    path: Path, mode: Literal["rb"] = "rb", buffer_size: int = BUFFER_BYTES
) -> Reader: ...
@overload
def open(
    path: Path, mode: Literal["wb", "xb"], buffer_size: int = BUFFER_BYTES
) -> Writer: ...
def open(
    path: Path, mode: Literal["rb", "wb", "xb"] = "rb", buffer_size: int = BUFFER_BYTES
) -> Reader | Writer:
    """Opens a binary file. Reads and writes that are smaller than ``buffer_size`` go through a buffer."""
    if mode not in FLAGS:
        raise ValueError(
            f"the mode must be 'rb', 'wb' or 'xb': for {mode!r}, use Python's own open()"
        )
    return (
        Reader(path, buffer_size) if mode == "rb" else Writer(path, mode, buffer_size)
    )


def is_native(path: Path) -> bool:
    """Whether the file, which must not be a folder, is on a Millrace volume whose daemon offers to pass FUSE by."""
    with Raw(path, "rb") as raw:
        return raw.descriptor.is_native()
