"""The parts of the real workloads that run in the Python that has PyTorch.

    programs.py make-images TAR COUNT
    programs.py trace-import
    programs.py load-images FOLDER CAP_SECONDS
    programs.py append FILE COUNT CAP_SECONDS
    programs.py check-appends FILE COUNT

Those that are timed print a line of JSON. Each imports only the libraries that it uses.
"""

import io
import json
import os
import sys
import tarfile
import time
import zlib
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

CLASSES = 10
IMAGE_SIDE = 224
EVENT_BYTES = 100


def report(start: float, done: int, count: int) -> None:
    seconds = time.monotonic() - start
    print(json.dumps({"seconds": seconds, "done": done, "capped": done < count}))


def make_images(path: str, count: int) -> None:
    """JPEGs of noise, in a folder for each class. Each has its checksum for a name."""
    import numpy
    from PIL import Image

    random = numpy.random.default_rng(0)
    with tarfile.open(path, "w") as tar:
        for number in range(count):
            pixels = random.integers(0, 256, (IMAGE_SIDE, IMAGE_SIDE, 3), numpy.uint8)
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "JPEG")
            data = file.getvalue()
            entry = tarfile.TarInfo(
                f"{number * CLASSES // count}/{zlib.crc32(data)}.jpg"
            )
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))


def trace_import() -> None:
    """Print the files that the interpreter and `import torch` open or map."""
    used = set()

    def note_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            used.add(str(arguments[0]))

    sys.addaudithook(note_open)
    import torch

    # PyTorch only checks that this program exists.
    used.add(os.path.join(torch.__path__[0], "bin/torch_shm_manager"))
    for module in list(sys.modules.values()):
        attributes = vars(module)
        used |= {str(attributes.get(name)) for name in ("__file__", "__cached__")}
    # The source of a compiled module is looked at, though it is not opened.
    used |= {
        source_from_cache(path)
        for path in used
        if "/__pycache__/" in path and path.endswith(".pyc")
    }
    maps = Path("/proc/self/maps").read_text().splitlines()
    used |= {line.split(maxsplit=5)[-1] for line in maps}
    print(*filter(os.path.isfile, used), sep="\n")


class ImageFolder:
    """A dataset like torchvision's of the same name, which also checks each file."""

    def __init__(self, folder: str) -> None:
        self.paths = sorted(Path(folder).glob("*/*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        import numpy
        from PIL import Image

        path = self.paths[index]
        data = path.read_bytes()
        if str(zlib.crc32(data)) != path.stem:
            raise ValueError(f"WRONG DATA in {path}")
        return numpy.array(Image.open(io.BytesIO(data)))


def load_images(folder: str, cap: float) -> None:
    import PIL.JpegImagePlugin  # noqa: F401 (so that no worker imports it on the clock)
    from torch.utils.data import DataLoader

    start = time.monotonic()
    images = ImageFolder(folder)
    done = 0
    # It has a name so that its workers are not ended on the clock after a `break`.
    batches = iter(DataLoader(images, batch_size=16, shuffle=True, num_workers=2))
    for batch in batches:
        done += len(batch)
        if time.monotonic() > start + cap:
            break
    report(start, done, len(images))


def event(number: int) -> bytes:
    return b"%*d\n" % (EVENT_BYTES - 1, number)


def append(path: str, count: int, cap: float) -> None:
    """Open, append and close for each event, as TensorBoard's writer does."""
    start = time.monotonic()
    done = 0
    while done < count and time.monotonic() < start + cap:
        with open(path, "ab") as file:
            file.write(event(done))
        done += 1
    report(start, done, count)


def check_appends(path: str, count: int) -> None:
    if Path(path).read_bytes() != b"".join(map(event, range(count))):
        sys.exit(f"WRONG DATA in {path}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["make-images", path, count]:
            make_images(path, int(count))
        case ["trace-import"]:
            trace_import()
        case ["load-images", folder, cap]:
            load_images(folder, float(cap))
        case ["append", path, count, cap]:
            append(path, int(count), float(cap))
        case ["check-appends", path, count]:
            check_appends(path, int(count))
        case _:
            sys.exit(__doc__)
