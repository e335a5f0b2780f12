"""Writing what ``torch.save`` writes for a tensor, with a faster checksum.

The archive is a zip file, and PyTorch spends longer on its CRC32 than the whole of a native write takes. So PyTorch makes
the archive with a gap in place of the tensor, and the checksum is filled in here.
"""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING

import torch

from . import _native
from ._files import Writer
from ._tensors import memory

if TYPE_CHECKING:
    from typing_extensions import Buffer

# For a smaller tensor, the checksum costs less than this does.
LEAST_BYTES = 256 << 10
# The checksum is in the descriptor that follows the tensor, and in its entry of the central directory.
DESCRIPTOR = b"PK\x07\x08"
ENTRY = b"PK\x01\x02"
ENTRY_NAME = b"archive/data/0"
ENTRY_CRC_OFFSET = 16
ENTRY_NAME_OFFSET = 46
CRC_BYTES = 4


class _Outline(io.RawIOBase):
    """Records what is written, and the gaps that are skipped."""

    def __init__(self) -> None:
        self.parts = [bytearray()]
        self.gaps: list[int] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer, /) -> int:
        self.parts[-1] += data
        return memoryview(data).nbytes

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self.gaps.append(offset if whence == os.SEEK_CUR else -1)
        self.parts.append(bytearray())
        return 0


def save(tensor: torch.Tensor, file: Writer) -> None:
    """Does what ``torch.save`` does, for a CPU tensor."""
    is_plain = (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not tensor.is_quantized
    )
    if not is_plain or tensor.nbytes < LEAST_BYTES or not _save_plain(tensor, file):
        torch.save(tensor, file)


def _save_plain(tensor: torch.Tensor, file: Writer) -> bool:
    """Writes nothing, and returns false, unless this version of PyTorch lays the archive out as is expected."""
    outline = _Outline()
    with torch.serialization.skip_data():
        torch.save(tensor, outline)
    stored = torch.empty(0, dtype=torch.uint8, device="cpu").set_(
        tensor.untyped_storage()
    )
    if outline.gaps != [stored.nbytes]:
        return False
    head, tail = outline.parts
    entry = tail.rfind(ENTRY_NAME) - ENTRY_NAME_OFFSET
    if (
        entry < 0
        or not tail.startswith(DESCRIPTOR)
        or not tail.startswith(ENTRY, entry)
    ):
        return False

    data = memory(stored)
    checksum = _native.crc32(data).to_bytes(CRC_BYTES, "little")
    for offset in (len(DESCRIPTOR), entry + ENTRY_CRC_OFFSET):
        tail[offset : offset + CRC_BYTES] = checksum
    for part in (head, data, tail):
        file.write(part)
    return True
