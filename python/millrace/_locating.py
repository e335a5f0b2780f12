"""Finding a tensor's bytes in the archive that ``torch.save`` makes of it, without reading them."""

from __future__ import annotations

import io
import os
import struct
import sys
import zipfile
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ._batches import read_ranges
from ._files import Reader

if TYPE_CHECKING:
    from typing_extensions import Buffer

# All of an archive but its tensor is within this distance of either end.
EDGE_BYTES = 4096
# A zip entry's header ends with the lengths of its name and of its extra field, which come before its data.
ENTRY_HEADER = struct.Struct("<26xHH")


class Archive(io.RawIOBase):
    """A range of a file, whose first and last bytes have been fetched already."""

    def __init__(
        self, file: Reader, offset: int, length: int, head: bytes, tail: bytes
    ) -> None:
        self.file = file
        self.offset = offset
        self._length = length
        self._fetched = [(0, head), (length - len(tail), tail)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = (
            offset
            + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}[
                whence
            ]
        )
        return self._position

    def readinto(self, buffer: Buffer, /) -> int:
        view = memoryview(buffer).cast("B")
        start = self._position
        end = max(min(start + len(view), self._length), start)
        known = (
            data[start - at : end - at]
            for at, data in self._fetched
            if at <= start and end <= at + len(data)
        )
        data = next(known, None)
        if data is None:
            (data,) = read_ranges([(self.file, self.offset + start, end - start)])
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


@dataclass(frozen=True)
class Saved:
    # It has the saved tensor's type, shape and strides, and no bytes.
    outline: torch.Tensor
    # Where its storage begins in the file.
    offset: int


def locate(archive: Archive) -> Saved | None:
    """Where the archive's tensor is, or ``None`` unless it is a plain one whose bytes can be used as they are."""
    with zipfile.ZipFile(archive) as entries:
        by_name = {
            entry.filename.split("/", 1)[-1]: entry for entry in entries.infolist()
        }
        storages = [
            entry for name, entry in by_name.items() if name.startswith("data/")
        ]
        is_native_order = (
            "byteorder" not in by_name
            or entries.read(by_name["byteorder"]).decode() == sys.byteorder
        )
        if (
            len(storages) != 1
            or storages[0].compress_type != zipfile.ZIP_STORED
            or not is_native_order
        ):
            return None
        # Only a dense tensor is sure to load with no bytes.
        if b"_rebuild_tensor_v" not in entries.read(by_name["data.pkl"]):
            return None

    archive.seek(0)
    outline = torch.load(archive, map_location="meta", weights_only=True)
    is_plain = type(outline) is torch.Tensor and outline.layout == torch.strided
    if (
        not is_plain
        or outline.is_conj()
        or outline.is_neg()
        or outline.untyped_storage().nbytes() != storages[0].file_size
    ):
        return None
    archive.seek(storages[0].header_offset)
    name_bytes, extra_bytes = ENTRY_HEADER.unpack(
        archive.read(ENTRY_HEADER.size) or b""
    )
    return Saved(
        outline,
        archive.offset
        + storages[0].header_offset
        + ENTRY_HEADER.size
        + name_bytes
        + extra_bytes,
    )
