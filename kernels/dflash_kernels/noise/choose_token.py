"""One step of a draft that runs token by token: chooses its token, and keeps its candidates."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.noise.state import NoiseState, draw_target_noise, target_noise
from dflash_kernels.op import HostOp


def reference(
    tokens: np.ndarray,  # out [requests]
    kept_ids: np.ndarray,  # out [requests, depth, candidates]: the chosen one is first
    kept_probs: np.ndarray,  # out [requests, depth, candidates]: without the noise
    ids: np.ndarray,  # [requests, candidates]: best first
    logits: np.ndarray,  # [requests, candidates]
    totals: np.ndarray,  # [requests, 1]: the log-sum-exp over the vocabulary
    step: np.ndarray,  # [1]: the depth, from 0
    noise: NoiseState,
    draft_idx_mapping: np.ndarray,  # [requests], with any stride: the req_idx, or -1
    temperatures: np.ndarray,  # [max_num_reqs]: with 0, the best candidate is chosen
    seeds: np.ndarray,  # [max_num_reqs]
    total_len: np.ndarray,  # [max_num_reqs]
) -> None:
    for request, req_idx in enumerate(draft_idx_mapping):
        chosen = 0
        if req_idx >= 0 and temperatures[req_idx] > 0:
            seed, position = int(seeds[req_idx]), int(total_len[req_idx] + step[0]) - 1
            scores = noise.weights[0] * logits[request] / temperatures[req_idx]
            for candidate, token in enumerate(ids[request]):
                drawn = target_noise(noise, seed, position, int(token))
                scores[candidate] += noise.weights[1] * drawn
            chosen = int(scores.argmax())
        order = np.arange(ids.shape[1])
        order[0], order[chosen] = chosen, 0
        tokens[request] = ids[request, chosen]
        kept_ids[request, step[0]] = ids[request][order]
        kept_probs[request, step[0]] = np.exp(logits[request][order] - totals[request, 0])


@triton.jit(do_not_specialize_on_alignment=["step", "draft_idx_mapping"])
def _kernel(
    tokens,
    kept_ids,
    kept_probs,
    ids,
    logits,
    totals,
    step,
    weights,
    draft_idx_mapping,
    idx_stride,
    temperatures,
    seeds,
    total_len,
    HASH_START: tl.constexpr,
    HASH_FLIP: tl.constexpr,
    DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, lane = tl.program_id(0), tl.arange(0, BLOCK)
    req_idx, depth = tl.load(draft_idx_mapping + request * idx_stride), tl.load(step)
    own_ids = tl.load(ids + request * COUNT + lane, lane < COUNT, 0)
    own_logits = tl.load(logits + request * COUNT + lane, lane < COUNT, -float("inf"))
    temperature = tl.load(temperatures + req_idx, req_idx >= 0, 0.0)
    chosen = tl.zeros([], tl.int32)
    if temperature > 0:
        seed, position = tl.load(seeds + req_idx), tl.load(total_len + req_idx) + depth - 1
        noises = draw_target_noise(seed, position, own_ids, HASH_START, HASH_FLIP)
        scores = tl.load(weights) * own_logits / temperature + tl.load(weights + 1) * noises
        chosen = tl.minimum(tl.argmax(scores, 0), COUNT - 1).to(tl.int32)
    tl.store(tokens + request, tl.sum(tl.where(lane == chosen, own_ids, 0), 0))
    place = tl.where(lane == chosen, 0, tl.where(lane == 0, chosen, lane))
    place += (request * DEPTH + depth) * COUNT
    tl.store(kept_ids + place, own_ids, lane < COUNT)
    tl.store(kept_probs + place, tl.exp(own_logits - tl.load(totals + request)), lane < COUNT)


def launch(tokens: torch.Tensor, kept_ids: torch.Tensor, noise: NoiseState, **others: Any) -> None:
    _, depth, count = kept_ids.shape
    _kernel[(len(tokens),)](
        tokens=tokens,
        kept_ids=kept_ids,
        weights=noise.weights,
        idx_stride=others["draft_idx_mapping"].stride(0),
        **others,
        HASH_START=noise.hash_start,
        HASH_FLIP=noise.hash_flip,
        DEPTH=depth,
        COUNT=count,
        BLOCK=triton.next_power_of_2(count),
        num_warps=1,
    )


choose_token = HostOp(launch, reference)
