"""Lookup's continuations, as the branches of one tree."""

from typing import NamedTuple

import torch

from dflash_kernels.op import Array

MAX_BRANCHES = 8
UNIT = 1 << 12  # A probability of 1, or the count of one hit.
# What offered a node. Of several matches that hold it, the longest counts.
DRAFT, OWN_TEXT, HISTORY, PREDICTION = range(4)
NUM_SOURCES = 3  # Of lookup.
MATCH_FLOORS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # Matches are rated in these bins of length.


class Branches(NamedTuple):
    """A branch has the tokens of an earlier one up to its fork. Those after it are its own."""

    token_ids: Array  # [requests, branches, nodes]: from the root on, and -1 past the end
    priors: Array  # The same, in UNITs: of its own tokens, given those before; 0 for the others
    length_bins: Array  # The same: of the match that its own tokens would extend
    forks: Array  # [requests, branches, 3]: the earlier branch, the depth, and its own source

    @classmethod
    def like(cls, tensor: torch.Tensor, requests: int, branches: int, nodes: int) -> "Branches":
        """Unwritten, on the device of `tensor`."""
        sizes = [(requests, branches, last) for last in (nodes, nodes, nodes, 3)]
        return cls(*(tensor.new_empty(size, dtype=torch.int64) for size in sizes))

    def clear(self) -> None:
        self.token_ids.fill_(-1)
        for tensor in self[1:]:
            tensor.zero_()
