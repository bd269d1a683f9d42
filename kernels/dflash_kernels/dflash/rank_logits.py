"""Each row's largest logits and its log-sum-exp, reading the logits once.

The first kernel keeps only each segment's maximum and sum. The k largest logits lie in the k
segments with the largest maxima, so the second kernel reads no others.
"""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

_SEGMENT = 128
_SEGMENTS_PER_PROGRAM = 32
_NO_KEY = tl.constexpr(-(1 << 63))
_LAST_INDEX = tl.constexpr((1 << 31) - 1)


def reference(
    values: torch.Tensor,  # out [rows, count], float32: best first; of equals, the lower column
    columns: torch.Tensor,  # out [rows, count]: 0 where the value is -inf
    totals: torch.Tensor | None,  # out [rows, 1], float32
    logits: torch.Tensor,  # [rows, vocabulary], with any row stride
) -> None:
    count = values.shape[1]
    for row, scores in enumerate(logits):
        best, order = scores.float().sort(descending=True, stable=True)
        values[row] = best[:count]
        columns[row] = torch.where(best[:count] > -torch.inf, order[:count], 0)
        if totals is not None:
            totals[row] = best.logsumexp(0)


@triton.jit
def _load_logits(logits, column, exists):
    """Padding rows may hold NaN, which counts as -inf."""
    scores = tl.load(logits + column, exists, -float("inf")).to(tl.float32)
    return tl.where(scores == scores, scores, -float("inf"))


@triton.jit
def _sort_key(scores, index):
    """An integer that orders by score, and then prefers the lower index."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)  # -0 equals 0.
    ordered = tl.where(bits < 0, bits ^ _LAST_INDEX, bits)
    return ordered.to(tl.int64) << 32 | (index ^ _LAST_INDEX).to(tl.int64)


@triton.jit
def _best_indices(scores, index, COUNT: tl.constexpr, BLOCK_COUNT: tl.constexpr):
    keys = _sort_key(scores, index)
    rank = tl.arange(0, BLOCK_COUNT)
    chosen = tl.zeros([BLOCK_COUNT], tl.int32)
    for nth in range(COUNT):
        best = tl.max(keys)
        keys = tl.where(keys == best, _NO_KEY, keys)
        chosen = tl.where(rank == nth, (best & _LAST_INDEX).to(tl.int32) ^ _LAST_INDEX, chosen)
    return chosen


@triton.jit
def _summarise(
    maxima,
    sums,
    logits,
    stride,
    WIDTH: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    segment = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column = segment[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    scores = _load_logits(logits + row * stride, column, column < WIDTH)
    top = tl.max(scores, 1)
    tl.store(maxima + row * SEGMENTS + segment, top, segment < SEGMENTS)
    if sums is not None:
        total = tl.sum(tl.exp(scores - tl.maximum(top, -1e30)[:, None]), 1)
        tl.store(sums + row * SEGMENTS + segment, total, segment < SEGMENTS)


@triton.jit(do_not_specialize_on_alignment=["values", "columns", "totals"])
def _select(
    values,
    columns,
    totals,
    maxima,
    sums,
    logits,
    stride,
    WIDTH: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_SEGMENTS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    segment = tl.arange(0, BLOCK_SEGMENTS)
    tops = tl.load(maxima + row * SEGMENTS + segment, segment < SEGMENTS, -float("inf"))
    if totals is not None:
        top = tl.maximum(tl.max(tops, 0), -1e30)
        parts = tl.load(sums + row * SEGMENTS + segment, segment < SEGMENTS, 0.0)
        tl.store(totals + row, top + tl.log(tl.sum(parts * tl.exp(tops - top), 0)))

    rank = tl.arange(0, BLOCK_COUNT)
    best_segments = _best_indices(tops, segment, COUNT, BLOCK_COUNT)
    column = best_segments[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    column = tl.where(rank[:, None] < COUNT, column, WIDTH)
    scores = _load_logits(logits, column, column < WIDTH)
    best_columns = _best_indices(scores, column, COUNT, BLOCK_COUNT)
    best = _load_logits(logits, best_columns, best_columns < WIDTH)
    best_columns = tl.where(best > -float("inf"), best_columns, 0)
    tl.store(values + row * COUNT + rank, best, rank < COUNT)
    tl.store(columns + row * COUNT + rank, best_columns, rank < COUNT)


def launch(
    values: torch.Tensor, columns: torch.Tensor, totals: torch.Tensor | None, logits: torch.Tensor
) -> None:
    (rows, width), count = logits.shape, values.shape[1]
    segments = triton.cdiv(width, _SEGMENT)
    maxima = values.new_empty((rows, segments))
    sums = None if totals is None else torch.empty_like(maxima)
    sizes = {"WIDTH": width, "SEGMENTS": segments, "SEGMENT": _SEGMENT}
    _summarise[rows, triton.cdiv(segments, _SEGMENTS_PER_PROGRAM)](
        maxima, sums, logits, logits.stride(0), **sizes, BLOCK=_SEGMENTS_PER_PROGRAM
    )
    _select[(rows,)](
        values=values,
        columns=columns,
        totals=totals,
        maxima=maxima,
        sums=sums,
        logits=logits,
        stride=logits.stride(0),
        **sizes,
        COUNT=count,
        BLOCK_SEGMENTS=triton.next_power_of_2(max(segments, count)),
        BLOCK_COUNT=triton.next_power_of_2(count),
    )


rank_logits = Op(launch, reference)
