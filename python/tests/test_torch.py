import io
import json
import os
import resource
import threading
import zipfile

import millrace
import millrace.safetensors
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from millrace.checkpoint import StorageReader, StorageWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def tensors():
    generator = torch.Generator().manual_seed(0)
    return {
        "large": torch.rand(1500, 700, generator=generator),
        "brain": torch.rand(33, 5, generator=generator).bfloat16(),
        "eighth": torch.rand(9, generator=generator).to(torch.float8_e4m3fn),
        "flags": torch.tensor([True, False, True]),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 4),
    }


def assert_same(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, tensor in expected.items():
        if isinstance(tensor, torch.Tensor):
            torch.testing.assert_close(loaded[name], tensor, rtol=0, atol=0)
        else:
            assert loaded[name] == tensor


def state():
    odd = {
        "transposed": torch.arange(12.0).reshape(3, 4).t(),
        "channels_last": torch.arange(120.0)
        .reshape(2, 3, 4, 5)
        .contiguous(memory_format=torch.channels_last),
        "view": torch.arange(100)[10:50:3],
        "conjugate": torch.tensor([1 + 2j, 3 - 1j]).conj(),
    }
    return tensors() | odd | {"step": 5, "name": "run"}


def blank(state):
    return {
        name: torch.zeros(value.shape, dtype=value.dtype)
        if isinstance(value, torch.Tensor)
        else None
        for name, value in state.items()
    }


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        (StorageWriter, StorageReader),
        (StorageWriter, dcp.FileSystemReader),
        (dcp.FileSystemWriter, StorageReader),
    ],
)
def test_checkpoints_are_those_of_the_stock_pair(folder, writer, reader):
    dcp.save(state(), storage_writer=writer(folder / "step", thread_count=2))
    loaded = blank(state())
    dcp.load(loaded, storage_reader=reader(folder / "step"))
    assert_same(loaded, state())


def test_large_tensors_are_saved_with_their_checksums_and_without_pytorchs_slow_one(
    tmp_path,
):
    for tensor in (tensors()["large"], tensors()["large"].t().bfloat16()):
        with millrace.open(tmp_path / "tensor", "wb") as file:
            assert millrace._saving._save_plain(tensor, file)
        ours = zipfile.ZipFile(tmp_path / "tensor")
        assert ours.testzip() is None
        torch.save(tensor, stock := io.BytesIO())
        # The rest is an id, which PyTorch derives from the checksums that it has made.
        end = ours.getinfo("archive/version").header_offset
        assert (tmp_path / "tensor").read_bytes()[:end] == stock.getvalue()[:end]
        assert torch.equal(torch.load(tmp_path / "tensor"), tensor)


def test_a_load_converts_types_heeds_its_planner_and_fails_on_a_short_file(
    volume, counted
):
    dcp.async_save(
        tensors(), storage_writer=StorageWriter(f"millrace://{volume}")
    ).result()

    class Scratch(dcp.DefaultLoadPlanner):
        scratch = torch.empty(1500 * 700)

        def resolve_tensor(self, item):
            return self.scratch[: item.lengths.numel()].view(item.lengths)

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(tensor)

    for planner in (dcp.DefaultLoadPlanner(), Scratch()):
        loaded = {"large": torch.zeros(700, 1500).t(), "brain": torch.zeros(33, 5)}
        dcp.load(loaded, storage_reader=StorageReader(volume), planner=planner)
        assert_same(loaded, {name: tensors()[name].float() for name in loaded})
    assert counted('fuse_requests_total.*"(read|write)"') == 0

    os.truncate(volume / "__0_0.distcp", 1 << 20)
    with pytest.raises(dcp.CheckpointException, match="cut short"):
        dcp.load(blank(tensors()), storage_reader=StorageReader(volume))


def test_a_checkpoint_may_have_more_files_than_may_be_open(folder):
    saved = {str(number): torch.tensor([number]) for number in range(220)}
    writer = StorageWriter(folder, single_file_per_rank=False, sync_files=False)
    dcp.save(saved, storage_writer=writer)
    loaded = {name: torch.tensor([-1]) for name in saved}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        dcp.load(loaded, storage_reader=StorageReader(folder))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(loaded, saved)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("serialization_format", dcp.filesystem.SerializationFormat)
def test_a_checkpoint_whose_further_thread_fails_is_not_published(
    volume, serialization_format
):
    other_has_begun = threading.Event()

    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            if threading.current_thread() is not threading.main_thread():
                other_has_begun.set()
                raise OSError("no room")
            other_has_begun.wait()
            return super().resolve_data(item)

    with pytest.raises(dcp.CheckpointException, match="no room|could not be written"):
        writer = StorageWriter(
            volume, thread_count=2, serialization_format=serialization_format
        )
        dcp.save(tensors(), storage_writer=writer, planner=Failing())
    assert not (volume / ".metadata").exists()


def reshard(rank, rendezvous, saved, loaded):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2
    )
    mesh = init_device_mesh("cpu", (2,))
    whole = tensors()["large"]
    dcp.save(
        {"large": distribute_tensor(whole, mesh, [Shard(0)])},
        storage_writer=StorageWriter(saved),
    )
    for dimension in (0, 1):
        target = {
            "large": distribute_tensor(
                torch.zeros_like(whole), mesh, [Shard(dimension)]
            )
        }
        dcp.load(target, storage_reader=StorageReader(loaded))
        assert torch.equal(target["large"].full_tensor(), whole)
    dist.destroy_process_group()


def test_ranks_save_shards_and_load_them_cut_another_way_elsewhere(
    volume, elsewhere, tmp_path
):
    torch.multiprocessing.spawn(
        reshard, (tmp_path / "rendezvous", volume, elsewhere), nprocs=2
    )


def test_forked_data_loader_workers_use_a_file_that_their_parent_has_used(volume):
    rows = torch.arange(64 * 2048).reshape(64, 2048)
    (volume / "rows").write_bytes(rows.numpy().tobytes())
    file = millrace.open(volume / "rows")

    class Rows:
        def __len__(self):
            return len(rows)

        def __getitems__(self, numbers):
            batch = torch.empty(len(numbers), 2048, dtype=rows.dtype)
            millrace.read_into(
                (file, number * row.nbytes, row.numpy())
                for number, row in zip(numbers, batch)
            )
            return list(batch)

    assert torch.equal(Rows().__getitems__([3])[0], rows[3])
    loader = torch.utils.data.DataLoader(
        Rows(), batch_size=8, num_workers=2, multiprocessing_context="fork"
    )
    assert torch.equal(torch.cat(list(loader)), rows)


def test_safetensors_load_as_the_library_saved_them(folder):
    safetensors.torch.save_file(tensors(), folder / "model", metadata={"format": "pt"})
    assert_same(millrace.safetensors.load_file(folder / "model"), tensors())
    assert list(millrace.safetensors.load_file(folder / "model", names=["brain"])) == [
        "brain"
    ]
    assert millrace.safetensors.load_file(folder / "model", "meta")["large"].is_meta
    with pytest.raises(KeyError, match="no tensor named absent"):
        millrace.safetensors.load_file(folder / "model", names=["absent"])


@pytest.mark.skipif(
    not torch.cuda.is_available(), reason="SKIPPED: pinned memory needs a GPU"
)
def test_safetensors_are_pinned_beside_a_gpu(volume):
    safetensors.torch.save_file(tensors(), volume / "model")
    assert millrace.safetensors.load_file(volume / "model")["large"].is_pinned()
    assert torch.equal(
        millrace.safetensors.load_file(volume / "model", "cuda")["large"].cpu(),
        tensors()["large"],
    )


def test_a_damaged_safetensors_file_is_refused_with_the_cause(tmp_path):
    def with_header(header, data=b"12345678"):
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + data

    good = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    for cause, damaged in [
        ("git lfs pull", b"version https://git-lfs.github.com/spec/v1\n"),
        ("begin with a header", b""),
        ("cut short", with_header({"a": good}, b"1234")),
        ("cover", with_header({"a": good, "b": good})),
        ("match its shape", with_header({"a": good | {"shape": [-1, -2]}})),
        ("type F4", with_header({"a": good | {"dtype": "F4"}})),
        ("cannot load", with_header([])),
    ]:
        (tmp_path / "model").write_bytes(damaged)
        with pytest.raises(ValueError, match=cause):
            millrace.safetensors.load_file(tmp_path / "model")
