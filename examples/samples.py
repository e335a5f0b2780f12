"""A DataLoader that reads each shuffled batch of samples with one call, straight into the batch's tensor.

python samples.py FILE
"""

import sys
from pathlib import Path

import millrace
import torch

SAMPLES = 2000
SAMPLE_TOKENS = 2048
SAMPLE_BYTES: int = SAMPLE_TOKENS * torch.int32.itemsize


class Samples:
    """Samples of one size, back to back in a file. Forked workers share the open file, and others open it again."""

    def __init__(self, path: Path) -> None:
        self.file = millrace.open(path)

    def __len__(self) -> int:
        size: int = self.file.size
        return size // SAMPLE_BYTES

    def __getitems__(self, numbers: list[int]) -> torch.Tensor:
        batch = torch.empty(len(numbers), SAMPLE_TOKENS, dtype=torch.int32)
        rows = zip(numbers, batch.numpy(), strict=True)
        millrace.read_into(
            (self.file, number * SAMPLE_BYTES, row) for number, row in rows
        )
        return batch


def main(path: Path) -> None:
    if not path.exists():
        tokens = torch.arange(SAMPLES, dtype=torch.int32).repeat_interleave(
            SAMPLE_TOKENS
        )
        with millrace.open(path, "wb") as file:
            file.write(tokens.numpy())

    loader = torch.utils.data.DataLoader(
        Samples(path),
        batch_size=64,
        shuffle=True,
        num_workers=2,
        collate_fn=torch.as_tensor,
    )
    seen = {token for batch in loader for token in batch[:, -1].tolist()}
    how = "natively" if millrace.is_native(path) else "through the kernel"
    print(f"read {len(seen)} samples {how}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
