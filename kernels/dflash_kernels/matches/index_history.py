"""Adds the answers that were last written to the history's index, in their order."""

import numpy as np
import triton
import triton.language as tl

from dflash_kernels.matches.history import (
    CONTEXT,
    NGRAM_SIZES,
    TAG_BITS,
    TOKEN_MASK,
    WAYS,
    HistoryState,
    find_entry,
)
from dflash_kernels.op import HostOp

_PARTS, _BLOCK = 8, 128


def reference(history: HistoryState) -> None:
    capacity, before = len(history.token_ids), np.zeros(CONTEXT, np.int64)
    for position in range(history.newest[0], history.newest[1]):
        scope = history.scopes[position % capacity]
        if not scope:
            continue
        for back in range(CONTEXT):
            before[back] = history.token_ids[(position - 1 - back) % capacity]
        for table in range(len(history.entries)):
            bucket, tag, way = find_entry(history, table, scope, before)
            distance = position - (bucket[way] >> TAG_BITS) if way >= 0 else 0
            history.links[table, position % capacity] = distance if distance < capacity else 0
            bucket[way if way >= 0 else bucket.argmin()] = position << TAG_BITS | tag


@triton.jit
def _kernel(
    token_ids,
    scopes,
    links,
    entries,
    newest,
    multipliers,
    capacity,
    buckets,
    CONTEXT: tl.constexpr,
    WAYS: tl.constexpr,
    TAG_BITS: tl.constexpr,
    TOKEN_MASK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each program has buckets of its own, so the result does not depend on their order."""
    table, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    lanes, back, ways = tl.arange(0, BLOCK), tl.arange(0, CONTEXT)[None, :], tl.arange(0, WAYS)
    weights = tl.load(multipliers + table * CONTEXT + back)
    tag_mask = (1 << TAG_BITS) - 1
    first, end = tl.load(newest), tl.load(newest + 1)
    while first < end:
        positions = first + lanes
        scope = tl.load(scopes + positions % capacity, positions < end, 0)
        places = (positions[:, None] - 1 - back) % capacity
        before = tl.load(token_ids + places, scope[:, None] != 0, 0).to(tl.int64)
        keys = (scope >> 1) + tl.sum((before & TOKEN_MASK) * weights, 1)
        is_own = (scope != 0) & (keys % buckets % parts == part)
        lane = tl.min(tl.where(is_own, lanes, BLOCK), 0)
        while lane < BLOCK:
            key, position = tl.sum(tl.where(lanes == lane, keys, 0), 0), first + lane
            bucket = entries + (table * buckets + key % buckets) * WAYS
            held, tag = tl.load(bucket + ways), key // buckets & tag_mask
            ages = tl.where((held != 0) & (held & tag_mask == tag), -1, held)
            oldest = tl.min(ages, 0)
            way = tl.min(tl.where(ages == oldest, ways, WAYS), 0)
            distance = position - (tl.sum(tl.where(ways == way, held, 0), 0) >> TAG_BITS)
            link = tl.where((oldest < 0) & (distance < capacity), distance, 0)
            tl.store(links + table * capacity + position % capacity, link)
            tl.debug_barrier()
            tl.store(bucket + way, position << TAG_BITS | tag)
            tl.debug_barrier()  # The next key may have the same bucket.
            lane = tl.min(tl.where(is_own & (lanes > lane), lanes, BLOCK), 0)
        first += BLOCK


def launch(history: HistoryState) -> None:
    _kernel[len(NGRAM_SIZES), _PARTS](
        *history[:-1],
        **history.sizes(),
        CONTEXT=CONTEXT,
        WAYS=WAYS,
        TAG_BITS=TAG_BITS,
        TOKEN_MASK=TOKEN_MASK,
        BLOCK=_BLOCK,
    )


index_history = HostOp(launch, reference)
