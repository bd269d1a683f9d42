"""Takes one Newton step towards the weights under which the sampled tokens are likeliest."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.calibration.state import NEVER
from dflash_kernels.noise.state import NoiseState
from dflash_kernels.op import HostOp

_DECAY = 0.999  # Of the curvature, for each token.
_RIDGE = 4.0  # The curvature of about a dozen tokens.
_MOST_SURPRISE = 4.0  # A token that a grammar or a penalty forced must not outweigh many others.
_MOST_STEP = 0.25
_LEAST_WEIGHT, _MOST_WEIGHT = 0.25, 8.0  # The noise's may be 0.
_BLOCK_REQUESTS = 32


def _within(value: float, most: float) -> float:
    return min(max(value, -most), most)


def reference(
    noise: NoiseState,
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    all_token_ids: np.ndarray,  # [max_num_reqs, max length]
    total_len: np.ndarray,  # [max_num_reqs]
) -> None:
    by_probs, by_noise, curvature, count = 0.0, 0.0, np.zeros(3), 0
    for req_idx in draft_idx_mapping[draft_idx_mapping >= 0]:
        position = noise.predicted_at[req_idx]
        noise.predicted_at[req_idx] = NEVER
        if position >= min(total_len[req_idx], all_token_ids.shape[1]):
            continue
        hits = np.flatnonzero(noise.token_ids[req_idx] == all_token_ids[req_idx, position])
        if not len(hits):
            continue
        log_probs, noises = noise.log_probs[req_idx], noise.noises[req_idx]
        scores = noise.weights[0] * log_probs + noise.weights[1] * noises
        chances = np.exp(scores - scores.max())
        chances /= chances.sum()
        log_probs, noises = (
            log_probs - (chances * log_probs).sum(),
            noises - (chances * noises).sum(),
        )
        by_probs += _within(log_probs[hits[0]], _MOST_SURPRISE)
        by_noise += _within(noises[hits[0]], _MOST_SURPRISE)
        curvature[0] += (chances * log_probs * log_probs).sum()
        curvature[1] += (chances * noises * noises).sum()
        curvature[2] += (chances * log_probs * noises).sum()
        count += 1
    noise.curvature[:] = noise.curvature * _DECAY**count + curvature
    first, second = noise.curvature[0] + _RIDGE, noise.curvature[1] + _RIDGE
    across = noise.curvature[2]
    divisor = first * second - across * across
    for_probs = noise.weights[0] + _within(
        (second * by_probs - across * by_noise) / divisor, _MOST_STEP
    )
    for_noise = noise.weights[1] + _within(
        (first * by_noise - across * by_probs) / divisor, _MOST_STEP
    )
    noise.weights[0] = min(max(for_probs, _LEAST_WEIGHT), _MOST_WEIGHT)
    noise.weights[1] = min(max(for_noise, 0.0), _MOST_WEIGHT)


@triton.jit
def _clamp(value, least, most):
    return tl.minimum(tl.maximum(value, least), most)


@triton.jit(do_not_specialize=["requests"])
def _kernel(
    weights,
    curvature,
    token_ids,
    log_probs,
    noises,
    predicted_at,
    draft_idx_mapping,
    all_token_ids,
    max_length,
    total_len,
    requests,
    NEVER: tl.constexpr,
    DECAY: tl.constexpr,
    RIDGE: tl.constexpr,
    SURPRISE: tl.constexpr,
    STEP: tl.constexpr,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    """One program sums in a fixed order, so all ranks learn the same."""
    choice = tl.arange(0, BLOCK_COUNT)[None, :]
    for_probs, for_noise = tl.load(weights), tl.load(weights + 1)
    zero = tl.zeros([], tl.float32)
    by_probs, by_noise, first, second, across, count = zero, zero, zero, zero, zero, zero
    for start in range(0, requests, BLOCK_REQUESTS):
        request = start + tl.arange(0, BLOCK_REQUESTS)
        req_idx = tl.load(draft_idx_mapping + request, request < requests, -1)
        position = tl.load(predicted_at + req_idx, req_idx >= 0, NEVER)
        is_known = position < tl.minimum(tl.load(total_len + req_idx, req_idx >= 0, 0), max_length)
        tl.debug_barrier()  # Several warps may hold each position.
        tl.store(predicted_at + req_idx, NEVER, req_idx >= 0)
        truth = tl.load(all_token_ids + req_idx * max_length + position, is_known, 0)
        own, exists = req_idx[:, None] * COUNT + choice, is_known[:, None] & (choice < COUNT)
        is_hit = exists & (tl.load(token_ids + own, exists, 0) == truth[:, None])
        hit = tl.min(tl.where(is_hit, choice, COUNT), 1)[:, None]
        own_probs, own_noises = (
            tl.load(log_probs + own, exists, 0.0),
            tl.load(noises + own, exists, 0.0),
        )
        scores = tl.where(choice < COUNT, for_probs * own_probs + for_noise * own_noises, -1e30)
        chances = tl.exp(scores - tl.max(scores, 1)[:, None])
        chances = tl.where(hit < COUNT, chances / tl.sum(chances, 1)[:, None], 0.0)
        own_probs -= tl.sum(chances * own_probs, 1)[:, None]
        own_noises -= tl.sum(chances * own_noises, 1)[:, None]
        is_truth = is_hit & (choice == hit)
        by_probs += tl.sum(tl.where(is_truth, _clamp(own_probs, -SURPRISE, SURPRISE), 0.0))
        by_noise += tl.sum(tl.where(is_truth, _clamp(own_noises, -SURPRISE, SURPRISE), 0.0))
        first += tl.sum(chances * own_probs * own_probs)
        second += tl.sum(chances * own_noises * own_noises)
        across += tl.sum(chances * own_probs * own_noises)
        count += tl.sum(is_truth.to(tl.float32))

    kept = tl.exp(count * tl.log(DECAY))
    first += kept * tl.load(curvature)
    second += kept * tl.load(curvature + 1)
    across += kept * tl.load(curvature + 2)
    tl.debug_barrier()  # Every warp has read the old ones.
    tl.store(curvature, first)
    tl.store(curvature + 1, second)
    tl.store(curvature + 2, across)
    first, second = first + RIDGE, second + RIDGE
    divisor = first * second - across * across
    for_probs += _clamp((second * by_probs - across * by_noise) / divisor, -STEP, STEP)
    for_noise += _clamp((first * by_noise - across * by_probs) / divisor, -STEP, STEP)
    tl.store(weights, _clamp(for_probs, LEAST, MOST))
    tl.store(weights + 1, _clamp(for_noise, 0.0, MOST))


def launch(
    noise: NoiseState, draft_idx_mapping: torch.Tensor, all_token_ids: torch.Tensor, **others: Any
) -> None:
    count = noise.token_ids.shape[1]
    _kernel[(1,)](
        **{name: x for name, x in noise._asdict().items() if isinstance(x, torch.Tensor)},
        draft_idx_mapping=draft_idx_mapping,
        all_token_ids=all_token_ids,
        max_length=all_token_ids.stride(0),
        **others,
        requests=len(draft_idx_mapping),
        NEVER=NEVER,
        DECAY=_DECAY,
        RIDGE=_RIDGE,
        SURPRISE=_MOST_SURPRISE,
        STEP=_MOST_STEP,
        LEAST=_LEAST_WEIGHT,
        MOST=_MOST_WEIGHT,
        COUNT=count,
        BLOCK_REQUESTS=_BLOCK_REQUESTS,
        BLOCK_COUNT=triton.next_power_of_2(count),
    )


update_noise_scale = HostOp(launch, reference)
