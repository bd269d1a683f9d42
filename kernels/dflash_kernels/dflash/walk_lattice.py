"""Walks DFlash2's lattice from left to right, greedily or by sampling."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import HostOp


def _uniform(seed: int, position: int) -> float:
    """A draw that depends on the seed and position alone, and not on the target's noise."""
    bits = (seed ^ seed >> 32) & 0x7FFFFFFF
    for _ in range(3):
        bits = (bits + position) * 0x2C1B3C6D & 0x7FFFFFFF
        bits ^= bits >> 15
    return (bits >> 7) / 2**24


def reference(
    tokens: np.ndarray,  # out [requests, at least depth]
    scores: np.ndarray,  # [requests, depth, predecessor, candidate]
    ids: np.ndarray,  # [requests, depth, candidates]
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    temperatures: np.ndarray,  # [max_num_reqs]
    seeds: np.ndarray,  # [max_num_reqs]
    total_len: np.ndarray,  # [max_num_reqs]: tokens so far
    draft_logits: np.ndarray | None,  # in/out [max_num_reqs, steps, vocabulary]; None is greedy
    written_ids: np.ndarray | None,  # in/out [max_num_reqs, depth, candidates]: its finite entries
) -> None:
    for request, req_idx in enumerate(draft_idx_mapping):
        choice = 0
        for step in range(ids.shape[1]):
            logits = scores[request, step, choice]
            choice = int(logits.argmax())
            if draft_logits is not None and written_ids is not None and req_idx >= 0:
                if temperatures[req_idx] > 0:
                    weights = np.exp((logits - logits[choice]) / temperatures[req_idx]).cumsum()
                    draw = _uniform(int(seeds[req_idx]), int(total_len[req_idx]) + step)
                    choice = int((weights[:-1] <= draw * weights[-1]).sum())
                for token in written_ids[req_idx, step]:
                    draft_logits[req_idx, step, token] = -np.inf
                for column, token in enumerate(ids[request, step]):
                    draft_logits[req_idx, step, token] = logits[column]
                    written_ids[req_idx, step, column] = token
            tokens[request, step] = ids[request, step, choice]


@triton.jit
def _kernel(
    tokens,
    tokens_stride,
    scores,
    ids,
    draft_idx_mapping,
    temperatures,
    seeds,
    total_len,
    draft_logits,
    req_stride,
    step_stride,
    written_ids,
    DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0)
    req_idx = tl.load(draft_idx_mapping + request).to(tl.int64)
    lane = tl.arange(0, BLOCK)
    inside = lane < COUNT
    choice = tl.zeros([], tl.int32)
    for step in range(DEPTH):
        first = (request * DEPTH + step) * COUNT
        row = tl.load(scores + (first + choice) * COUNT + lane, inside, -float("inf"))
        choice = tl.minimum(tl.argmax(row, 0), COUNT - 1).to(tl.int32)
        if draft_logits is not None:  # noqa: SIM102 (decided at compile time)
            if req_idx >= 0:
                temperature = tl.load(temperatures + req_idx)
                if temperature > 0:
                    seed, position = tl.load(seeds + req_idx), tl.load(total_len + req_idx) + step
                    bits = (seed ^ seed >> 32) & 0x7FFFFFFF
                    for _ in tl.static_range(3):
                        bits = (bits + position) * 0x2C1B3C6D & 0x7FFFFFFF
                        bits ^= bits >> 15
                    weights = tl.exp((row - tl.max(row, 0)) / temperature)
                    draw = (bits >> 7).to(tl.float32) / 16777216 * tl.sum(weights, 0)
                    below = tl.sum((tl.cumsum(weights, 0) <= draw).to(tl.int32), 0)
                    choice = tl.minimum(below, COUNT - 1).to(tl.int32)
                logits = draft_logits + req_idx * req_stride + step * step_stride
                written = written_ids + (req_idx * DEPTH + step) * COUNT + lane
                candidates = tl.load(ids + first + lane, inside, 0)
                tl.store(logits + tl.load(written, inside, 0), -float("inf"), inside)
                tl.debug_barrier()
                tl.store(logits + candidates, row, inside)
                tl.store(written, candidates, inside)
        tl.store(tokens + request * tokens_stride + step, tl.load(ids + first + choice))


def launch(
    tokens: torch.Tensor, ids: torch.Tensor, draft_logits: torch.Tensor | None, **others: Any
) -> None:
    requests, depth, count = ids.shape
    strides = (0, 0) if draft_logits is None else draft_logits.stride()[:2]
    _kernel[(requests,)](
        tokens=tokens,
        tokens_stride=tokens.stride(0),
        **others,
        ids=ids,
        draft_logits=draft_logits,
        req_stride=strides[0],
        step_stride=strides[1],
        DEPTH=depth,
        COUNT=count,
        BLOCK=triton.next_power_of_2(count),
        num_warps=1,
    )


walk_lattice = HostOp(launch, reference)
