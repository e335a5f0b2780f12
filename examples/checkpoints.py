"""Sharded, asynchronous checkpoints on a Millrace volume, resumed from the last that is safe.

torchrun --nproc-per-node 2 checkpoints.py FOLDER STEPS
"""

import os
import sys
from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from millrace.checkpoint import StorageReader, StorageWriter
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

SAVE_EVERY = 5


def is_safe(step: Path) -> bool:
    """Whether the checkpoint is whole, and in the pool rather than only on the nodes that wrote it."""
    is_whole = (step / ".metadata").exists()
    return is_whole and os.getxattr(step, "user.millrace.backlog") == b"0"


def main(folder: Path, steps: int) -> None:
    dist.init_process_group("gloo")
    # A save runs beside training, so its collectives need a group of their own.
    savers = dist.new_group(backend="gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())

    def state() -> dict[str, object]:
        return dict(
            zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True)
        )

    # One rank chooses, since a checkpoint may become safe between two ranks' looks.
    choice = [
        max(
            (int(step.name) for step in folder.glob("[0-9]*") if is_safe(step)),
            default=0,
        )
    ]
    dist.broadcast_object_list(choice)
    (first,) = choice
    if first:
        saved = state()
        dcp.load(saved, storage_reader=StorageReader(folder / str(first)))
        set_state_dict(
            model,
            optimizer,
            model_state_dict=saved["model"],
            optim_state_dict=saved["optimizer"],
        )

    saving: Future[object] | None = None
    for step in range(first + 1, steps + 1):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = torch.randn(16, 1024)
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.8f}", flush=True)
        if step % SAVE_EVERY == 0:
            if saving:
                saving.result()
            saving = dcp.async_save(
                state(),
                storage_writer=StorageWriter(folder / str(step)),
                process_group=savers,
            )
    if saving:
        saving.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
