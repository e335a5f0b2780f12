"""append.py SOURCE TARGET TIMES: appends a file to another, each time with one asynchronous, direct write."""

import ctypes
import mmap
import os
import platform
import struct
import sys
from pathlib import Path

IO_SETUP, IO_SUBMIT, IO_GETEVENTS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}[
    platform.machine()
]
PWRITE = 1

source, target, times = sys.argv[1:]
contents = Path(source).read_bytes()
aligned = mmap.mmap(-1, len(contents))
aligned.write(contents)
address = ctypes.addressof(ctypes.c_char.from_buffer(aligned))
file = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_DIRECT)

syscall = ctypes.CDLL(None).syscall
context = ctypes.c_ulong()
assert syscall(IO_SETUP, 1, ctypes.byref(context)) == 0
for _ in range(int(times)):
    request = ctypes.create_string_buffer(
        struct.pack("16xHxxIQQ24x", PWRITE, file, address, len(contents))
    )
    event = ctypes.create_string_buffer(32)
    assert (
        syscall(
            IO_SUBMIT,
            context,
            1,
            ctypes.byref(ctypes.c_void_p(ctypes.addressof(request))),
        )
        == 1
    )
    assert syscall(IO_GETEVENTS, context, 1, 1, event, None) == 1
    assert struct.unpack_from("16xq", event) == (len(contents),)
os.close(file)
