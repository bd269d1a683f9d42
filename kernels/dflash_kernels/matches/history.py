"""A ring of finished answers, and an index of the n-grams before each of their tokens.

A position counts the tokens written since the ring was empty. Each answer follows `CONTEXT + 1`
tokens that are never proposed: -1, and the end of its prompt.

An n-gram's key depends on its scope. The index holds a key's newest position, and each position
links to the one before it with that key. So a key takes one entry however often it occurs, and a
search takes the same few reads at any size.
"""

import random
from typing import NamedTuple

import numpy as np
import torch

from dflash_kernels.op import Array

NGRAM_SIZES = (16, 4, 2, 1)  # Each has an index of its own.
CONTEXT = max(NGRAM_SIZES)
MATCHES_PER_SIZE = 6
NUM_MATCHES = len(NGRAM_SIZES) * MATCHES_PER_SIZE
WAYS = 8  # Entries in a bucket. A new key takes the oldest.
TAG_BITS = 20  # An entry is a position, and then these bits of its key.
TAG_MASK = (1 << TAG_BITS) - 1
TOKEN_MASK = (1 << 24) - 1  # With it, and scopes under 2**62, no key overflows.
_MIN_BUCKETS = 4096


class HistoryState(NamedTuple):
    token_ids: Array  # [capacity]
    scopes: Array  # [capacity]: of an answer's tokens, and 0 for those before it
    links: Array  # [sizes, capacity]: how far back the same key lies, or 0
    entries: Array  # [sizes, buckets, ways]
    newest: Array  # [2]: the first position of the last write, and the one after its last
    multipliers: Array  # [sizes, CONTEXT]: by distance back, and 0 beyond the n-gram
    req_scopes: Array  # [max_num_reqs]: 0 finds nothing

    @classmethod
    def allocate(cls, capacity: int, max_num_reqs: int, buckets: int = 0) -> "HistoryState":
        """On the default device."""
        buckets = (buckets or max(capacity // WAYS, _MIN_BUCKETS)) | 1
        draw = random.Random(0).getrandbits
        multipliers = [[draw(34) * (back < n) for back in range(CONTEXT)] for n in NGRAM_SIZES]
        return cls(
            token_ids=torch.zeros(capacity, dtype=torch.int32),
            scopes=torch.zeros(capacity, dtype=torch.int64),
            links=torch.zeros(len(NGRAM_SIZES), capacity, dtype=torch.int32),
            entries=torch.zeros(len(NGRAM_SIZES), buckets, WAYS, dtype=torch.int64),
            newest=torch.zeros(2, dtype=torch.int64),
            multipliers=torch.tensor(multipliers),
            req_scopes=torch.zeros(max_num_reqs, dtype=torch.int64),
        )

    def sizes(self) -> dict[str, int]:
        """For a Triton kernel."""
        return {"capacity": len(self.token_ids), "buckets": self.entries.shape[1]}

    def clear(self) -> None:
        for tensor in (self.token_ids, self.scopes, self.links, self.entries, self.newest):
            tensor.zero_()


def find_entry(
    history: HistoryState, table: int, scope: int, before: np.ndarray
) -> tuple[np.ndarray, int, int]:
    """An n-gram's bucket, its tag, and the way that holds it or -1. `before` is newest first."""
    key = scope >> 1
    for back in range(CONTEXT):
        key += (np.int64(before[back]) & TOKEN_MASK) * history.multipliers[table, back]
    buckets = history.entries.shape[1]
    bucket, tag = history.entries[table, key % buckets], key // buckets & TAG_MASK
    for way in range(WAYS):
        if bucket[way] and bucket[way] & TAG_MASK == tag:
            return bucket, tag, way
    return bucket, tag, -1
