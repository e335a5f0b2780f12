"""A writer and a reader for ``torch.distributed.checkpoint``. The files are those of PyTorch's own pair."""

from __future__ import annotations

import dataclasses
import io
import os
import queue
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    FileSystemReader,
    FileSystemWriter,
)
from torch.distributed.checkpoint.filesystem import FileSystem, _StorageInfo
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from . import _files
from ._batches import read_ranges
from ._locating import EDGE_BYTES, Archive, Saved, locate
from ._open_files import Allowance
from ._saving import save
from ._tensors import fill

# Tensors that cannot be read straight into their targets pass through about this much memory at a time.
STAGING_BYTES = 1 << 30

# A file's path, its name, and what goes in it.
_File = tuple[_files.Path, str, list[WriteItem]]


class _NativeFiles(FileSystem):  # type: ignore[misc]
    @contextmanager
    def create_stream(self, path: _files.Path, mode: str) -> Iterator[io.IOBase]:
        with _files.Reader(path) if mode == "rb" else _files.Writer(path) as stream:
            yield stream

    def init_path(self, path: _files.Path) -> Any:
        return super().init_path(_files.plain_path(path))


class StorageWriter(FileSystemWriter):  # type: ignore[misc]
    """Takes the place, and the arguments, of ``FileSystemWriter``."""

    def __init__(self, path: _files.Path, *arguments: Any, **options: Any) -> None:
        super().__init__(_files.plain_path(path), *arguments, **options)
        self.fs = _NativeFiles()

    def write_data(
        self, plan: SavePlan, planner: SavePlanner
    ) -> Future[list[WriteResult]]:
        written = super().write_data(plan, planner)
        # PyTorch only prints the errors of its further threads, and would go on to publish the checkpoint.
        if len(written.wait()) != len(plan.items):
            raise OSError(
                f"a file in {self.path} could not be written: the error of its thread is printed above"
            )
        return written

    def _write_data(
        self, planner: SavePlanner, files: queue.Queue[_File]
    ) -> Future[list[WriteResult]]:
        # PyTorch's own loop overlaps copies from a GPU with writes, and knows the other formats.
        overlaps_copies = (
            torch.accelerator.is_available()
            and self.thread_count == 1
            and self.per_thread_copy_ahead > 0
        )
        if (
            overlaps_copies
            or self.transforms.extensions
            or self.serialization_format.name != "TORCH_SAVE"
        ):
            return super()._write_data(planner, files)

        waiting = [files.get() for _ in range(files.qsize())]
        if self.thread_count == 1:
            results = [self._write_file(planner, *file) for file in waiting]
        else:
            with ThreadPoolExecutor(self.thread_count) as threads:
                results = list(
                    threads.map(lambda file: self._write_file(planner, *file), waiting)
                )
        written: Future[list[WriteResult]] = Future()
        written.set_result([result for of_file in results for result in of_file])
        return written

    def _write_file(
        self, planner: SavePlanner, path: _files.Path, name: str, items: list[WriteItem]
    ) -> list[WriteResult]:
        results = []
        with _files.Writer(path) as file:
            for item in items:
                offset = file.tell()
                data = planner.resolve_data(item)
                if isinstance(data, io.BytesIO):
                    file.write(data.getbuffer())
                else:
                    tensor = data.detach().cpu()
                    # A view would bring all of its storage along.
                    save(
                        tensor
                        if tensor.untyped_storage().nbytes() == tensor.nbytes
                        else tensor.clone(),
                        file,
                    )
                length = file.tell() - offset
                results.append(
                    WriteResult(item.index, length, _StorageInfo(name, offset, length))
                )
            if self.sync_files:
                os.fsync(file.fileno())
        return results


class StorageReader(FileSystemReader):  # type: ignore[misc]
    """Takes the place of ``FileSystemReader``. It reads all tensors at once, and only the parts that this rank needs."""

    def __init__(self, path: _files.Path, *arguments: Any, **options: Any) -> None:
        super().__init__(_files.plain_path(path), *arguments, **options)
        self.fs = _NativeFiles()

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_file: dict[str, list[ReadItem]] = {}
        others = []
        for item in plan.items:
            place = self.storage_data[item.storage_index]
            if item.type == LoadItemType.TENSOR and not getattr(
                place, "transform_descriptors", None
            ):
                by_file.setdefault(place.relative_path, []).append(item)
            else:
                others.append(item)

        while by_file:
            with Allowance() as allowance, ExitStack() as stack:
                items = []
                for name in list(by_file)[: allowance.renew()]:
                    file = stack.enter_context(
                        _files.Reader(self.fs.concat_path(self.path, name), EDGE_BYTES)
                    )
                    items += [(file, item) for item in by_file.pop(name)]
                others += self._read_tensors(items, planner)
        return super().read_data(dataclasses.replace(plan, items=others), planner)

    def _read_tensors(
        self, items: list[tuple[_files.Reader, ReadItem]], planner: LoadPlanner
    ) -> list[ReadItem]:
        """Reads the plain tensors, and returns the items that are not."""
        places = [(file, self.storage_data[item.storage_index]) for file, item in items]
        edges = [min(place.length, EDGE_BYTES) for _, place in places]
        heads = read_ranges(
            (file, place.offset, edge)
            for (file, place), edge in zip(places, edges, strict=True)
        )
        tails = read_ranges(
            (file, place.offset + place.length - edge, edge)
            for (file, place), edge in zip(places, edges, strict=True)
        )

        batch = _Batch(planner)
        others = []
        for (_, item), (file, place), head, tail in zip(
            items, places, heads, tails, strict=True
        ):
            if len(tail) < min(place.length, EDGE_BYTES):
                raise EOFError(
                    f"{file.name} ends before {item.storage_index.fqn} does: it has been cut short"
                )
            if saved := locate(Archive(file, place.offset, place.length, head, tail)):
                batch.add(file, saved, item)
            else:
                others.append(item)
        batch.finish()
        return others


class _Batch:
    """The tensors that are to be read together."""

    def __init__(self, planner: LoadPlanner) -> None:
        self._planner = planner
        # Another planner may hand out one scratch tensor again and again, so it gets its items one at a time.
        self._has_lasting_targets = all(
            getattr(type(planner), method, None) is getattr(DefaultLoadPlanner, method)
            for method in ("resolve_tensor", "transform_tensor", "commit_tensor")
        )
        self._ranges: list[tuple[_files.Reader, int, torch.Tensor]] = []
        self._targets: set[int] = set()
        self._staged: list[tuple[ReadItem, torch.Tensor]] = []
        self._staged_bytes = 0

    def add(self, file: _files.Reader, saved: Saved, item: ReadItem) -> None:
        wanted = saved.outline
        for dimension, (start, length) in enumerate(
            zip(item.storage_offsets, item.lengths, strict=True)
        ):
            wanted = wanted.narrow(dimension, start, length)
        offset = saved.offset + wanted.storage_offset() * wanted.element_size()

        target = (
            self._planner.resolve_tensor(item).detach()
            if self._has_lasting_targets
            else None
        )
        if target is not None and self._takes_as_is(target, wanted):
            self._targets.add(target.data_ptr())
            self._ranges.append((file, offset, target))
            return

        last = sum(
            (size - 1) * stride
            for size, stride in zip(wanted.shape, wanted.stride(), strict=True)
        )
        is_pinned = target is not None and target.is_cuda
        span = torch.empty(
            last + 1 if wanted.numel() else 0,
            dtype=wanted.dtype,
            device="cpu",
            pin_memory=is_pinned,
        )
        self._ranges.append((file, offset, span))
        self._staged.append((item, span.as_strided(wanted.shape, wanted.stride())))
        self._staged_bytes += span.nbytes
        if self._staged_bytes >= STAGING_BYTES:
            self.finish()

    def _takes_as_is(self, target: torch.Tensor, wanted: torch.Tensor) -> bool:
        """Whether the file has the very bytes that the target needs, and no tied tensor is being filled already."""
        is_plain = (
            type(target) is torch.Tensor
            and target.is_cpu
            and target.layout == torch.strided
        )
        return (
            is_plain
            and (target.dtype, target.shape) == (wanted.dtype, wanted.shape)
            and target.is_contiguous()
            and wanted.is_contiguous()
            and not (target.is_conj() or target.is_neg())
            and target.data_ptr() not in self._targets
        )

    def finish(self) -> None:
        fill(self._ranges)
        for item, tensor in self._staged:
            target = self._planner.resolve_tensor(item).detach()
            if target.shape != tensor.shape:
                raise ValueError(
                    f"{item.storage_index.fqn} was saved as {tensor.shape}, and not {target.shape}"
                )
            self._planner.commit_tensor(item, target.copy_(tensor))
        self._ranges.clear()
        self._targets.clear()
        self._staged.clear()
        self._staged_bytes = 0
