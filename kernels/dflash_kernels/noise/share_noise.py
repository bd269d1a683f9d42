"""Turns a sampled request's candidates' probabilities into their chances under its noise."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.noise.state import LEAST_PROB, NoiseState, draw_target_noise, target_noise
from dflash_kernels.op import HostOp

# All tokens that are no candidate count as one more, with the mean of the noise.
_MEAN_NOISE = 0.5772
_LEAST_REST = 1e-4  # Less would be the sum's rounding.


def _log(prob: np.float32) -> np.float32:
    """NaN counts as 0."""
    return np.log(prob if prob > LEAST_PROB else np.float32(LEAST_PROB))


def reference(
    cond_probs: np.ndarray,  # in and out [requests, depth, 1 or predecessors, candidates]
    noise: NoiseState,
    ids: np.ndarray,  # [requests, depth, candidates]
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    temperatures: np.ndarray,  # [max_num_reqs]
    seeds: np.ndarray,  # [max_num_reqs]
    total_len: np.ndarray,  # [max_num_reqs]
) -> None:
    count = ids.shape[2]
    noises, log_probs = np.full(count + 1, _MEAN_NOISE), np.zeros(count + 1)
    for request, req_idx in enumerate(draft_idx_mapping):
        if req_idx < 0 or temperatures[req_idx] == 0:
            continue
        for step in range(ids.shape[1]):
            seed, position = int(seeds[req_idx]), int(total_len[req_idx]) + step - 1
            for candidate, token in enumerate(ids[request, step]):
                noises[candidate] = target_noise(noise, seed, position, int(token))
            for column, probs in enumerate(cond_probs[request, step]):
                for candidate, prob in enumerate(probs):
                    log_probs[candidate] = _log(prob)
                log_probs[count] = np.log(max(1 - np.exp(log_probs[:count]).sum(), _LEAST_REST))
                log_probs /= temperatures[req_idx]
                scores = noise.weights[0] * log_probs + noise.weights[1] * noises
                odds = np.exp(scores - scores.max())
                probs[:] = odds[:count] / odds.sum()
                if step == 0 and column == 0:
                    noise.token_ids[req_idx] = ids[request, 0]
                    noise.log_probs[req_idx] = log_probs[:count]
                    noise.noises[req_idx] = noises[:count]
                    noise.predicted_at[req_idx] = total_len[req_idx]


@triton.jit
def _kernel(
    cond_probs,
    weights,
    last_ids,
    last_log_probs,
    last_noises,
    predicted_at,
    ids,
    draft_idx_mapping,
    temperatures,
    seeds,
    total_len,
    HASH_START: tl.constexpr,
    HASH_FLIP: tl.constexpr,
    LEAST_PROB: tl.constexpr,
    LEAST_REST: tl.constexpr,
    MEAN_NOISE: tl.constexpr,
    COLUMNS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    request, step = tl.program_id(0), tl.program_id(1)
    req_idx = tl.load(draft_idx_mapping + request)
    if req_idx < 0:
        return
    temperature = tl.load(temperatures + req_idx)
    if temperature == 0:
        return
    row, length = request * tl.num_programs(1) + step, tl.load(total_len + req_idx)
    column, choice = tl.arange(0, BLOCK_COLUMNS)[:, None], tl.arange(0, BLOCK_COUNT)[None, :]
    tokens = tl.load(ids + row * COUNT + choice, choice < COUNT, 0)
    seed = tl.load(seeds + req_idx)
    noises = draw_target_noise(seed, length + step - 1, tokens, HASH_START, HASH_FLIP)

    exists = (column < COLUMNS) & (choice < COUNT)
    entries = cond_probs + (row * COLUMNS + column) * COUNT + choice
    probs = tl.load(entries, exists, 0.0)
    probs = tl.where(probs > LEAST_PROB, probs, LEAST_PROB)
    log_probs = tl.log(probs) / temperature
    rest = tl.log(tl.maximum(1 - tl.sum(probs, 1), LEAST_REST))[:, None] / temperature
    for_probs, for_noise = tl.load(weights), tl.load(weights + 1)
    scores = tl.where(choice < COUNT, for_probs * log_probs + for_noise * noises, -float("inf"))
    rest = for_probs * rest + for_noise * MEAN_NOISE
    top = tl.maximum(tl.max(scores, 1)[:, None], rest)
    odds = tl.exp(scores - top)
    tl.debug_barrier()  # Several warps may hold each entry.
    tl.store(entries, odds / (tl.sum(odds, 1)[:, None] + tl.exp(rest - top)), exists)

    if step == 0:
        own, is_first = req_idx * COUNT + choice + 0 * column, exists & (column == 0)
        tl.store(last_ids + own, tokens + 0 * column, is_first)
        tl.store(last_log_probs + own, log_probs, is_first)
        tl.store(last_noises + own, noises + 0 * column, is_first)
        tl.store(predicted_at + req_idx, length)


def launch(cond_probs: torch.Tensor, noise: NoiseState, **others: Any) -> None:
    requests, depth, columns, count = cond_probs.shape
    _kernel[requests, depth](
        cond_probs=cond_probs,
        weights=noise.weights,
        last_ids=noise.token_ids,
        last_log_probs=noise.log_probs,
        last_noises=noise.noises,
        predicted_at=noise.predicted_at,
        **others,
        HASH_START=noise.hash_start,
        HASH_FLIP=noise.hash_flip,
        LEAST_PROB=LEAST_PROB,
        LEAST_REST=_LEAST_REST,
        MEAN_NOISE=_MEAN_NOISE,
        COLUMNS=columns,
        COUNT=count,
        BLOCK_COLUMNS=triton.next_power_of_2(columns),
        BLOCK_COUNT=triton.next_power_of_2(count),
    )


share_noise = HostOp(launch, reference)
