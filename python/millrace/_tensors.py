"""Using tensors' own memory as buffers."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from ._batches import read_into
from ._files import Reader


def memory(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which the caller must keep for as long as it uses them."""
    assert tensor.is_cpu and tensor.is_contiguous()
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def fill(ranges: Sequence[tuple[Reader, int, torch.Tensor]]) -> None:
    """Fills each contiguous CPU tensor from ``(file, offset, tensor)``, in one batch."""
    ranges = [
        (file, offset, tensor) for file, offset, tensor in ranges if tensor.nbytes
    ]
    counts = read_into(
        (file, offset, memory(tensor)) for file, offset, tensor in ranges
    )
    for (file, offset, tensor), count in zip(ranges, counts, strict=True):
        if count < tensor.nbytes:
            raise EOFError(
                f"{file.name} ends within the tensor at byte {offset}: the file has been cut short"
            )
