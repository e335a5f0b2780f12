"""How many files a batch may have open at once. The batches of all threads share half of the process's limit."""

from __future__ import annotations

import os
import resource
from typing import Self

# Opening more files together gains nothing.
MOST_FILES = 256

_shares: dict[Allowance, int] = {}
# The threads that had shares do not exist in a child.
os.register_at_fork(after_in_child=_shares.clear)


class Allowance:
    """One batch's share, which it gives back at the end of a ``with`` block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _shares.pop(self, None)

    def renew(self) -> int:
        """How many files the batch may open next, once it has closed the last. It is at least one, so none waits."""
        budget = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        _shares[self] = 0
        # It is claimed before the others' are counted, so that two threads cannot both take what is left.
        _shares[self] = fair = min(MOST_FILES, budget // len(_shares))
        excess = max(sum(_shares.copy().values()) - budget, 0)
        _shares[self] = share = max(fair - excess, 1)
        return share
