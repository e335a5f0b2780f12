"""Reads and writes files on Millrace volumes through shared memory, and not through FUSE.

Paths are those of the mount, and there is nothing to configure. On any other file system the same calls make ordinary
reads and writes.

``millrace.filesystem`` is for fsspec. ``millrace.checkpoint`` and ``millrace.safetensors`` need PyTorch.
"""

from importlib.metadata import version

from ._batches import read_files, read_into, read_ranges
from ._files import Reader, Writer, is_native, open

__all__ = [
    "Reader",
    "Writer",
    "is_native",
    "open",
    "read_files",
    "read_into",
    "read_ranges",
]
__version__ = version("millrace")
