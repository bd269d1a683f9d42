"""Moves each request's accepted rows to its front, as if it had verified them as a chain."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import HostOp

_BLOCK = 1024


def reference(
    words: np.ndarray,  # in and out [tokens, any width], int32: a row of any dtype, as words
    query_start_loc: np.ndarray,  # [requests + 1]
    idx_mapping: np.ndarray,  # [requests]
    num_sampled: np.ndarray,  # [requests]
    paths: np.ndarray,  # [max_num_reqs, rows of a tree]: ascending, so no needed row is written
) -> None:
    for request, req_idx in enumerate(idx_mapping):
        start = query_start_loc[request]
        for depth in range(1, num_sampled[request]):
            words[start + depth] = words[start + paths[req_idx, depth]]


@triton.jit
def _kernel(
    words,
    stride,
    query_start_loc,
    idx_mapping,
    num_sampled,
    paths,
    paths_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words += tl.load(query_start_loc + request).to(tl.int64) * stride + column
    paths += tl.load(idx_mapping + request) * paths_stride
    for depth in range(1, tl.load(num_sampled + request)):
        row = tl.load(paths + depth)
        if row != depth:
            moved = tl.load(words + row * stride, column < WIDTH)
            tl.debug_barrier()  # Another warp may still be reading the row that is written.
            tl.store(words + depth * stride, moved, column < WIDTH)


def launch(
    words: torch.Tensor, idx_mapping: torch.Tensor, paths: torch.Tensor, **others: Any
) -> None:
    width = words.shape[1]
    _kernel[len(idx_mapping), triton.cdiv(width, _BLOCK)](
        words=words,
        stride=words.stride(0),
        **others,
        idx_mapping=idx_mapping,
        paths=paths,
        paths_stride=paths.stride(0),
        WIDTH=width,
        BLOCK=min(triton.next_power_of_2(width), _BLOCK),
    )


move_rows = HostOp(launch, reference)
