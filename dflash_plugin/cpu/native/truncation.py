"""Keeps a row's largest logits: min-p, top-k and top-p, and the draft's candidates."""

from typing import Annotated, Any

import numpy as np
import torch

from dflash_plugin.cpu.native.lang import (
    Floats,
    Ints,
    exp,
    heap_floats,
    heap_ints,
    helper,
    lane_max,
    lane_sum,
    load,
    maximum,
    release,
    splat,
    where_at_least,
)
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.rows import NEG_INF, WIDE, fill, largest, logsumexp, share


@Kernel
def min_p(
    thread: int,
    threads: int,
    programs_0: int,
    logits: Floats,
    logits_stride: int,
    expanded_idx_mapping: Ints,
    min_p: Floats,
    vocab_size: int,
) -> None:
    for row in share(programs_0, thread, threads):
        values, least = logits + row * logits_stride, min_p[expanded_idx_mapping[row]]
        if least > 0:
            bound = largest(values, vocab_size) + np.log(least)
            for i in range(vocab_size):
                if values[i] < bound:
                    values[i] = NEG_INF


@helper
def _has_any(values: Floats, first: int, count: int, bound: np.float32) -> bool:
    """False only if none of WIDE values from `first` reaches `bound`."""
    return first + WIDE > count or lane_max(maximum(load(values, first, WIDE), NEG_INF)) >= bound


@helper
def _amount_above(
    values: Floats, count: int, bound: np.float32, total: np.float32, by_mass: bool
) -> float:
    """A lower limit on the count, or the probability, of the values that reach `bound`."""
    sums = splat(0.0, WIDE)
    for first in range(0, count - count % WIDE, WIDE):
        x = load(values, first, WIDE)
        sums = sums + where_at_least(x, bound, exp(x - total) if by_mass else splat(1.0, WIDE))
    return lane_sum(sums)


@helper
def _sift(heap: Ints, size: int, place: int, values: Floats) -> None:
    """In a heap of indices, with the largest value and then the lowest index on top."""
    while True:
        best = place
        for child in range(2 * place + 1, min(2 * place + 3, size)):
            x, y = values[heap[child]], values[heap[best]]
            if x > y or (x == y and heap[child] < heap[best]):
                best = child
        if best == place:
            return
        heap[place], heap[best], place = heap[best], heap[place], best


@Kernel
def _truncate(
    thread: int,
    threads: int,
    logits: Floats,
    ks: Ints,
    ps: Floats,
    rows: Annotated[int, Size("logits", 0)],
    count: Annotated[int, Size("logits", 1)],
    stride: Annotated[int, Stride("logits", 0)],
) -> None:
    heap, kept = heap_ints(count), heap_floats(count)
    for row in share(rows, thread, threads):
        values = logits + row * stride
        k, p = min(ks[row], count) if ks else count, ps[row] if ps else np.float32(1)
        if k == count and p >= 1:
            continue
        # Lower a bound until enough lies above it, so that only those few need ordering.
        top, total = largest(values, count), logsumexp(values, count, np.float32(1))
        bound = np.float32(-3e38)
        for gap in (4, 7, 10, 14, 20, 32):
            if _amount_above(values, count, np.float32(top - gap), total, k == count) >= (
                k if k < count else p + 1e-4
            ):
                bound = np.float32(top - gap)
                break
        size = 0
        for first in range(0, count, WIDE):
            for i in range(
                first, min(first + WIDE, count) if _has_any(values, first, count, bound) else 0
            ):
                if values[i] >= bound:
                    heap[size], size = i, size + 1
        for place in range(size // 2, -1, -1):
            _sift(heap, size, place, values)

        taken, mass = 0, 0.0
        while taken < min(k, size) and (k < count or mass < p or taken == 0):
            last = size - 1 - taken
            heap[0], heap[last], kept[taken] = heap[last], heap[0], values[heap[0]]
            _sift(heap, last, 0, values)
            mass, taken = mass + np.exp(np.float64(kept[taken] - total)), taken + 1
        fill(values, 0, count, NEG_INF)
        allowed = p * mass if k < count and p < 1 else np.inf  # Top-p is of what top-k leaves.
        for i in range(taken):
            if allowed > 0 or i == 0:
                values[heap[size - 1 - i]] = kept[i]
            allowed -= np.exp(np.float64(kept[i] - total))
    release(heap)
    release(kept)


def top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    _truncate(logits=logits, ks=k, ps=p)
    return logits


@Kernel
def _rank(
    thread: int,
    threads: int,
    best: Floats,
    columns: Ints,
    totals: Floats,
    logits: Floats,
    wanted: Annotated[int, Size("best", 1)],
    rows: Annotated[int, Size("logits", 0)],
    count: Annotated[int, Size("logits", 1)],
    stride: Annotated[int, Stride("logits", 0)],
) -> None:
    for row in share(rows, thread, threads):
        values, tops, places = logits + row * stride, best + row * wanted, columns + row * wanted
        for i in range(wanted):
            tops[i], places[i] = NEG_INF, 0
        for first in range(0, count, WIDE):
            if _has_any(values, first, count, tops[wanted - 1]):
                for column in range(first, min(first + WIDE, count)):
                    value, i = values[column], wanted - 1
                    if value > tops[i]:
                        while i > 0 and value > tops[i - 1]:
                            tops[i], places[i], i = tops[i - 1], places[i - 1], i - 1
                        tops[i], places[i] = value, column
        if totals:
            totals[row] = logsumexp(values, count, np.float32(1))


def rank_logits(values: torch.Tensor, **others: Any) -> None:
    _rank(best=values, **others)
