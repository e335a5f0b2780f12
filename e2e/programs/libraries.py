"""Saves through one mount and loads through another. Arguments: the two mounts, and a local scratch file."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def weights():
    generator = torch.Generator().manual_seed(1)
    return {f"layer{n}": torch.rand(2048, 1024, generator=generator) for n in range(8)}


def assert_same(loaded):
    expected = weights()
    assert loaded.keys() == expected.keys()
    assert all(torch.equal(loaded[name], expected[name]) for name in expected)


def save_sharded(rank, mounts, rendezvous):
    """Each rank writes its shard through its own mount, as it would on its own node."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = {k: distribute_tensor(v, mesh, [Shard(0)]) for k, v in weights().items()}
    dcp.save(state, checkpoint_id=mounts[rank] / "sharded")
    dist.destroy_process_group()


def main(a, b, rendezvous):
    torch.save(weights(), a / "model.pt")
    assert_same(torch.load(b / "model.pt"))
    assert_same(torch.load(b / "model.pt", mmap=True))

    save_file(weights(), a / "model.safetensors")
    assert_same(load_file(b / "model.safetensors"))

    torch.multiprocessing.spawn(save_sharded, ([a, b], rendezvous), nprocs=2)
    assert len(list((b / "sharded").glob("*.distcp"))) == 2
    restored = {name: torch.empty_like(tensor) for name, tensor in weights().items()}
    dcp.load(restored, checkpoint_id=b / "sharded")
    assert_same(restored)

    # Both mounts fill one cache at once, which takes locks, renames and symbolic links.
    def download(mount):
        return Path(hf_hub_download(MODEL, "model.safetensors", cache_dir=mount / "hf"))

    began = time.monotonic()
    first, second = ThreadPoolExecutor().map(download, [a, b])
    assert first.is_symlink() and second.is_symlink()
    assert load_file(first).keys() == load_file(second).keys()
    print(f"filled the shared cache in {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
