"""Turns the draft's confidence and a match's length into probabilities, and records them."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.calibration import state
from dflash_kernels.calibration.state import (
    CalibrationState,
    count_followed,
    hit_ratio,
    load_followed,
    load_ratio,
    predict,
)
from dflash_kernels.op import HostOp

_UNIT, _PRIOR = tl.constexpr(state.UNIT), tl.constexpr(state.PRIOR)
_CLASSES, _NGRAM_CLASSES = tl.constexpr(state.CLASSES), tl.constexpr(state.NGRAM_CLASSES)
_DRAFT_BINS, _ALONE = tl.constexpr(state.DRAFT_BINS), tl.constexpr(state.ALONE)
_CEILING, _BRANCHES = tl.constexpr(state.CEILING), tl.constexpr(state.MAX_NGRAM_BRANCHES)
_DRAFT_DEPTHS, _CHAIN = tl.constexpr(state.DRAFT_DEPTHS), tl.constexpr(state.CHAIN)
_PROBS_PER_PROGRAM = 2048


def _clip(prob: np.float32) -> np.float32:
    """NaN becomes 0."""
    return min(prob, np.float32(1)) if prob > 0 else np.float32(0)


def _support(token: int, ids: np.ndarray, cond_probs: np.ndarray) -> float:
    """The draft's probability for `token`, as a mean over the candidates before it."""
    support = 0.0
    for candidate in np.flatnonzero(ids == token):
        for prob in cond_probs[:, candidate]:
            support += float(_clip(prob)) / len(cond_probs)
    return support


def reference(
    calibrated_probs: np.ndarray,  # out, as `cond_probs`
    ngram_probs: np.ndarray,  # out, as `ngram_token_ids`
    calibration: CalibrationState,
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx; with -1, nothing is written
    ids: np.ndarray,  # [requests, depth, candidates]; the depth is 0 without a draft pass
    cond_probs: np.ndarray,  # [requests, depth, 1 or predecessors, candidates], contiguous
    ngram_token_ids: np.ndarray,  # [requests, nodes]
    match_lens: np.ndarray,  # [requests]
    total_len: np.ndarray,  # [max_num_reqs]
    temperatures: np.ndarray,  # [max_num_reqs]
) -> None:
    for request, req_idx in enumerate(draft_idx_mapping):
        if req_idx < 0:
            continue
        predictions = calibration.predictions[req_idx]
        predictions[:] = 0
        calibration.predicted_at[req_idx] = total_len[req_idx]
        offset = state.CLASSES if temperatures[req_idx] > 0 else 0
        # A request on which the draft does worse than usual gets less from it.
        hits, expected = calibration.req_hit_counts[req_idx]
        req_scale = min((hits + state.PRIOR) / (expected + state.PRIOR), 1)
        for step, column, candidate in np.ndindex(cond_probs.shape[1:]):
            prior = _clip(cond_probs[request, step, column, candidate])
            kind = state.NGRAM_CLASSES + int(np.sqrt(prior) * np.float32(state.DRAFT_BINS - 0.01))
            kind += offset + min(step, state.DRAFT_DEPTHS - 1) * state.DRAFT_BINS
            prob = min(prior * hit_ratio(calibration, kind) * req_scale, state.CEILING)
            calibrated_probs[request, step, column, candidate] = prob
            if column == 0:
                index = calibration.first_drafted + step * calibration.candidates + candidate
                predict(calibration, req_idx, index, ids[request, step, candidate], kind, prior)

        num_supported = ids.shape[1]
        if calibration.form == state.CHAIN:  # It has no say after lookup has left it.
            followed = count_followed(ids[request, :, 0], ngram_token_ids[request])
            num_supported = min(followed + 1, num_supported)
        priors = calibration.ngram_priors * np.float32(match_lens[request] > 0)
        for step, token in enumerate(ngram_token_ids[request]):
            kind = calibration.match_classes[match_lens[request] + step]
            alone = kind + state.ALONE
            prob = predict(calibration, req_idx, step, token, alone + offset, priors[alone])
            calibration.ngram_only_probs[req_idx, step] = prob
            if step < num_supported:
                support = _support(token, ids[request, step], cond_probs[request, step])
                kind += (support > calibration.support_floors).sum()
                index = calibration.nodes + step
                prob = predict(calibration, req_idx, index, token, kind + offset, priors[kind])
            ngram_probs[request, step] = prob


@triton.jit
def _predict(place, tokens, classes, priors, exists, SIZE: tl.constexpr):
    tl.store(place, tokens, exists)
    tl.store(place + SIZE, classes, exists)
    tl.store(place + 2 * SIZE, (priors * _UNIT).to(tl.int64), exists)


@triton.jit
def _kernel(
    calibrated_probs,
    ngram_probs,
    ngram_only_probs,
    predictions,
    predicted_at,
    hit_counts,
    req_hit_counts,
    match_classes,
    support_floors,
    ngram_priors,
    draft_idx_mapping,
    ids,
    cond_probs,
    ngram_token_ids,
    match_lens,
    total_len,
    temperatures,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    SHARED: tl.constexpr,
    DRAFT_DEPTH: tl.constexpr,
    SIZE: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK_SHARED: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    request = tl.program_id(0)
    req_idx = tl.load(draft_idx_mapping + request)
    if req_idx < 0:
        return
    predictions += req_idx * 3 * SIZE
    tl.store(predicted_at + req_idx, tl.load(total_len + req_idx))
    offset = tl.where(tl.load(temperatures + req_idx) > 0, _CLASSES, 0)
    step = tl.program_id(1) * BLOCK_STEPS + tl.arange(0, BLOCK_STEPS)
    is_node, match = step < NODES, tl.load(match_lens + request)
    ngram_ids = tl.load(ngram_token_ids + request * NODES + step, is_node, -1)
    by_match = tl.load(match_classes + match + step, is_node, 0)

    priors = tl.load(ngram_priors + by_match + _ALONE, is_node & (match > 0), 0.0)
    classes = by_match + _ALONE + offset
    _predict(predictions + step, ngram_ids, classes, priors, is_node, SIZE)
    probs = tl.minimum(priors * load_ratio(hit_counts, classes, is_node, _PRIOR), _CEILING)
    tl.store(ngram_only_probs + req_idx * NODES + step, probs, is_node)

    branch = SIZE - 1 - tl.arange(0, _BRANCHES)
    is_branch = branch > SIZE - _BRANCHES
    _predict(predictions + branch, 0, 0, tl.zeros([_BRANCHES], tl.float32), is_branch, SIZE)

    depth = step[:, None, None]
    column = tl.arange(0, BLOCK_COLUMNS)[None, :, None]
    choice = tl.arange(0, BLOCK_COUNT)[None, None, :]
    drafted = predictions + NODES + SHARED + depth * COUNT + choice + 0 * column
    is_prediction = (depth < DRAFT_DEPTH) & (column == 0) & (choice < COUNT)
    if DEPTH == 0:
        _predict(predictions + NODES + step, 0, 0, tl.zeros_like(priors), step < SHARED, SIZE)
        _predict(drafted, 0, 0, tl.zeros(drafted.shape, tl.float32), is_prediction, SIZE)
    else:
        row = request * DEPTH + depth
        is_entry = (depth < DEPTH) & (column < COLUMNS) & (choice < COUNT)
        entry = (row * COLUMNS + column) * COUNT + choice
        tokens = tl.load(ids + row * COUNT + choice + 0 * column, is_entry, -2)
        weights = tl.load(cond_probs + entry, is_entry, 0.0)
        weights = tl.where(weights > 0, tl.minimum(weights, 1.0), 0.0)  # NaN too becomes 0.

        agreeing = tl.where(tokens == ngram_ids[:, None, None], weights, 0.0)
        support = tl.sum(tl.sum(agreeing, 2), 1) / COLUMNS
        classes = by_match
        for floor in tl.static_range(_ALONE - 1):
            classes += (support > tl.load(support_floors + floor)).to(tl.int64)
        is_shared = step < SHARED
        if FORM == _CHAIN:
            chain, found = ids + request * DEPTH * COUNT, ngram_token_ids + request * NODES
            is_shared &= step <= load_followed(chain, COUNT, found, SHARED, BLOCK_SHARED)
        priors = tl.load(ngram_priors + classes, is_shared & (match > 0), 0.0)
        classes, shared_ids = tl.where(is_shared, classes + offset, 0), ngram_ids * is_shared
        _predict(predictions + NODES + step, shared_ids, classes, priors, step < SHARED, SIZE)
        supported = priors * load_ratio(hit_counts, classes, is_shared, _PRIOR)
        probs = tl.where(is_shared, tl.minimum(supported, _CEILING), probs)

        bins = (tl.sqrt_rn(weights) * (_DRAFT_BINS - 0.01)).to(tl.int64) + _NGRAM_CLASSES + offset
        bins += tl.minimum(depth, _DRAFT_DEPTHS - 1) * _DRAFT_BINS
        _predict(drafted, tokens, bins, weights, is_prediction, SIZE)
        own = req_hit_counts + 2 * req_idx
        req_scale = tl.minimum((tl.load(own) + _PRIOR) / (tl.load(own + 1) + _PRIOR), 1.0)
        weights *= load_ratio(hit_counts, bins, is_entry, _PRIOR) * req_scale
        tl.store(calibrated_probs + entry, tl.minimum(weights, _CEILING), is_entry)
    tl.store(ngram_probs + request * NODES + step, probs, is_node)


def launch(calibration: CalibrationState, cond_probs: torch.Tensor, **others: Any) -> None:
    requests, depth, columns, _ = cond_probs.shape
    steps = max(calibration.nodes, calibration.draft_depth)
    block_columns = triton.next_power_of_2(columns)
    block_count = triton.next_power_of_2(calibration.candidates)
    block_steps = max(_PROBS_PER_PROGRAM // (block_columns * block_count), 1)
    block_steps = min(block_steps, triton.next_power_of_2(steps))
    _kernel[requests, triton.cdiv(steps, block_steps)](
        **others,
        **calibration.arguments_for(_kernel),
        cond_probs=cond_probs,
        DEPTH=depth,
        COLUMNS=columns,
        BLOCK_SHARED=triton.next_power_of_2(calibration.shared),
        BLOCK_STEPS=block_steps,
        BLOCK_COLUMNS=block_columns,
        BLOCK_COUNT=block_count,
        maxnreg=128,  # Left to itself, the compiler may spill so that more programs fit.
    )


calibrate_probs = HostOp(launch, reference)
