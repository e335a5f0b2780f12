"""Loading a safetensors file, with all of its tensors in flight together."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ._files import Path, Reader
from ._tensors import fill

LENGTH_BYTES = 8
# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
# Tensors on their way to a GPU pass through about this much pinned memory at a time.
STAGING_BYTES = 2 << 30
TORCH_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}


@dataclass(frozen=True)
class _Entry:
    name: str
    dtype: torch.dtype
    shape: list[int]
    # Where its bytes are in the file.
    start: int
    end: int


def _read_header(file: Reader) -> list[_Entry]:
    """The tensors, in the order of their bytes. They must cover the rest of the file exactly, as the format demands."""
    header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
    first = LENGTH_BYTES + header_bytes
    if header_bytes > MAX_HEADER_BYTES or first > file.size:
        raise ValueError(
            "it does not begin with a header, so it has another format, or is a pointer that needs `git lfs pull`"
        )

    entries = []
    for name, fields in json.loads(file.read(header_bytes)).items():
        if name == "__metadata__":
            continue
        dtype = getattr(torch, TORCH_DTYPES.get(fields["dtype"], ""), None)
        if dtype is None:
            raise ValueError(
                f"{name} has the type {fields['dtype']}, which only the safetensors library may load"
            )
        shape = fields["shape"]
        start, end = fields["data_offsets"]
        are_counts = all(
            type(number) is int and number >= 0 for number in (*shape, start, end)
        )
        if not are_counts or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the bytes of {name} do not match its shape")
        entries.append(_Entry(name, dtype, shape, first + start, first + end))

    entries.sort(key=lambda entry: (entry.start, entry.end))
    ends = [first, *(entry.end for entry in entries)]
    if ends != [*(entry.start for entry in entries), file.size]:
        raise ValueError(
            f"its tensors do not cover its {file.size} bytes exactly; it may have been cut short"
        )
    return entries


def load_file(
    path: Path,
    device: str | int | torch.device = "cpu",
    *,
    names: Iterable[str] | None = None,
    pin_memory: bool | None = None,
) -> dict[str, torch.Tensor]:
    """Does what ``safetensors.torch.load_file`` does, for all tensors or for those in ``names``.

    The tensors are read into pinned memory if there is a GPU, unless ``pin_memory`` says otherwise.
    """
    device = torch.device(device)
    is_pinned = torch.cuda.is_available() if pin_memory is None else pin_memory
    with Reader(path, buffer_size=64 << 10) as file:
        try:
            entries = _read_header(file)
        except (
            AttributeError,
            KeyError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(
                f"cannot load {file.name} as safetensors: {error}"
            ) from error
        if names is not None:
            wanted = {names} if isinstance(names, str) else set(names)
            if missing := wanted - {entry.name for entry in entries}:
                raise KeyError(f"{file.name} has no tensor named {min(missing)}")
            entries = [entry for entry in entries if entry.name in wanted]

        tensors = {}
        run: list[tuple[_Entry, torch.Tensor]] = []
        for entry in entries:
            run.append(
                (
                    entry,
                    torch.empty(
                        entry.shape,
                        dtype=entry.dtype,
                        device="cpu",
                        pin_memory=is_pinned,
                    ),
                )
            )
            is_full = (
                device.type != "cpu" and entry.end - run[0][0].start >= STAGING_BYTES
            )
            if is_full or entry is entries[-1]:
                fill([(file, entry.start, tensor) for entry, tensor in run])
                tensors.update({entry.name: tensor.to(device) for entry, tensor in run})
                run.clear()
        return tensors
