"""Counts the hits among each request's last predictions, by the text that has followed."""

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.calibration.state import (
    INDEPENDENT,
    MAX_COUNT,
    PRIOR,
    REQ_DECAY,
    UNIT,
    CalibrationState,
    count_followed,
    hit_ratio,
    load_followed,
    load_ratio,
)
from dflash_kernels.op import HostOp

_BLOCK = 256


def reference(
    calibration: CalibrationState,
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    all_token_ids: np.ndarray,  # [max_num_reqs, max length]
    total_len: np.ndarray,  # [max_num_reqs]
) -> None:
    for req_idx in draft_idx_mapping[draft_idx_mapping >= 0]:
        tokens, classes, priors = calibration.predictions[req_idx]
        text = all_token_ids[req_idx, calibration.predicted_at[req_idx] : total_len[req_idx]]
        # A prediction counts only if the text has the tokens that it was to follow.
        nodes, followed = calibration.nodes, np.full(calibration.num_branches + 1, len(text))
        for branch in range(calibration.num_branches):
            followed[branch] = count_followed(tokens[branch * nodes : (branch + 1) * nodes], text)
        if calibration.form != INDEPENDENT:
            chain = tokens[calibration.first_drafted :: calibration.candidates]
            followed[-1] = count_followed(chain, text)
        for index, step in enumerate(calibration.prediction_steps):
            is_reached = step <= followed[calibration.prediction_branches[index]]
            if priors[index] and step < len(text) and is_reached:
                is_hit = tokens[index] == text[step]
                calibration.hit_counts[classes[index], 0] += UNIT if is_hit else 0
                calibration.hit_counts[classes[index], 1] += priors[index]
    for kind in np.flatnonzero(calibration.hit_counts[:, 1] > MAX_COUNT):
        calibration.hit_counts[kind, 0] >>= 1
        calibration.hit_counts[kind, 1] >>= 1

    # A request's own counts are measured against the updated ones of all requests.
    for req_idx in draft_idx_mapping[draft_idx_mapping >= 0]:
        tokens, classes, priors = calibration.predictions[req_idx, :, calibration.first_drafted :]
        text = all_token_ids[req_idx, calibration.predicted_at[req_idx] : total_len[req_idx]]
        hits, expected = 0, 0.0
        for index in range(calibration.candidates if len(text) else 0):
            hits += UNIT if priors[index] and tokens[index] == text[0] else 0
            expected += priors[index] * hit_ratio(calibration, classes[index])
        counts = calibration.req_hit_counts[req_idx]
        counts[0] = counts[0] * REQ_DECAY + hits
        counts[1] = counts[1] * REQ_DECAY + expected


@triton.jit
def _count_hits(
    hit_counts,
    predictions,
    predicted_at,
    prediction_steps,
    prediction_branches,
    draft_idx_mapping,
    all_token_ids,
    max_length,
    total_len,
    NODES: tl.constexpr,
    NUM_BRANCHES: tl.constexpr,
    FIRST_DRAFTED: tl.constexpr,
    SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    DRAFT_DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    IS_INDEPENDENT: tl.constexpr,
    BLOCK_BRANCHES: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    req_idx = tl.load(draft_idx_mapping + tl.program_id(0))
    if req_idx < 0:
        return
    predictions += req_idx * 3 * SIZE
    start = tl.load(predicted_at + req_idx)
    known = tl.minimum(tl.load(total_len + req_idx), max_length) - start
    text = all_token_ids + req_idx * max_length + start

    branch, ahead = tl.arange(0, BLOCK_BRANCHES), tl.arange(0, BLOCK_STEPS)[None, :]
    is_known = ahead < tl.minimum(known, NODES)
    exists = is_known & (branch[:, None] < NUM_BRANCHES)
    looked_up = tl.load(predictions + branch[:, None] * NODES + ahead, exists, -1)
    agrees = exists & (looked_up == tl.load(text + ahead, is_known, 0))
    by_branch = tl.min(tl.where(agrees, BLOCK_STEPS, ahead), 1)
    by_draft = known
    if not IS_INDEPENDENT:
        depth = tl.minimum(known, DRAFT_DEPTH)
        by_draft = load_followed(predictions + FIRST_DRAFTED, COUNT, text, depth, BLOCK_STEPS)
    for first in range(0, SIZE, BLOCK):
        prediction = first + tl.arange(0, BLOCK)
        step = tl.load(prediction_steps + prediction, prediction < SIZE, 0)
        fixed_prior = tl.load(predictions + 2 * SIZE + prediction, prediction < SIZE, 0)
        owner = tl.load(prediction_branches + prediction, prediction < SIZE, 0)
        by_lookup = tl.sum(tl.where(owner[:, None] == branch[None, :], by_branch[None, :], 0), 1)
        is_reached = step <= tl.where(prediction < FIRST_DRAFTED, by_lookup, by_draft)
        is_decided = (fixed_prior > 0) & (step < known) & is_reached
        is_hit = tl.load(predictions + prediction, is_decided, 0) == tl.load(
            text + step, is_decided, 0
        )
        counts = hit_counts + 2 * tl.load(predictions + SIZE + prediction, is_decided, 0)
        tl.atomic_add(counts, tl.full([BLOCK], UNIT, tl.int64), is_decided & is_hit, sem="relaxed")
        tl.atomic_add(counts + 1, fixed_prior, is_decided, sem="relaxed")


@triton.jit
def _halve(hit_counts, CLASSES: tl.constexpr, MAX_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    exists = tl.arange(0, BLOCK) < CLASSES
    counts = hit_counts + 2 * tl.arange(0, BLOCK)
    hits, expected = tl.load(counts, exists, 0), tl.load(counts + 1, exists, 0)
    tl.debug_barrier()  # Several warps may hold each count.
    tl.store(counts, hits >> 1, expected > MAX_COUNT)
    tl.store(counts + 1, expected >> 1, expected > MAX_COUNT)


@triton.jit
def _count_req_hits(
    req_hit_counts,
    hit_counts,
    predictions,
    predicted_at,
    draft_idx_mapping,
    all_token_ids,
    max_length,
    total_len,
    FIRST_DRAFTED: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    PRIOR: tl.constexpr,
    DECAY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    req_idx = tl.load(draft_idx_mapping + tl.program_id(0))
    if req_idx < 0:
        return
    start = tl.load(predicted_at + req_idx)
    is_known = start < tl.minimum(tl.load(total_len + req_idx), max_length)
    truth = tl.load(all_token_ids + req_idx * max_length + start, is_known, 0)
    prediction = predictions + req_idx * 3 * SIZE + FIRST_DRAFTED + tl.arange(0, BLOCK)
    is_decided = is_known & (tl.arange(0, BLOCK) < COUNT)
    fixed_prior = tl.load(prediction + 2 * SIZE, is_decided, 0)
    is_hit = (fixed_prior > 0) & (tl.load(prediction, is_decided, 0) == truth)
    ratio = load_ratio(hit_counts, tl.load(prediction + SIZE, is_decided, 0), is_decided, PRIOR)
    own = req_hit_counts + 2 * req_idx
    tl.store(own, tl.load(own) * DECAY + tl.sum(tl.where(is_hit, UNIT, 0), 0))
    tl.store(own + 1, tl.load(own + 1) * DECAY + tl.sum(fixed_prior.to(tl.float32) * ratio, 0))


def launch(calibration: CalibrationState, **tensors: torch.Tensor) -> None:
    grid = (len(tensors["draft_idx_mapping"]),)
    shared = tensors | {"max_length": tensors["all_token_ids"].stride(0), "UNIT": UNIT}
    _count_hits[grid](
        **calibration.arguments_for(_count_hits),
        **shared,
        IS_INDEPENDENT=calibration.form == INDEPENDENT,
        BLOCK_BRANCHES=triton.next_power_of_2(calibration.num_branches),
        BLOCK_STEPS=triton.next_power_of_2(max(calibration.nodes, calibration.draft_depth)),
        BLOCK=_BLOCK,
    )
    classes = len(calibration.hit_counts)
    _halve[(1,)](calibration.hit_counts, classes, MAX_COUNT, triton.next_power_of_2(classes))
    _count_req_hits[grid](
        **calibration.arguments_for(_count_req_hits),
        **shared,
        PRIOR=PRIOR,
        DECAY=REQ_DECAY,
        BLOCK=triton.next_power_of_2(calibration.candidates),
        num_warps=1,
    )


update_calibration = HostOp(launch, reference)
