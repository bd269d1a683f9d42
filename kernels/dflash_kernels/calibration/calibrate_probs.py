"""Turns the draft's confidence and lookup's priors into probabilities, and records them."""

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
from dflash_kernels.matches.branches import OWN_TEXT, UNIT, Branches
from dflash_kernels.op import HostOp

_UNIT, _PRIOR = tl.constexpr(UNIT), tl.constexpr(state.PRIOR)
_CLASSES, _NGRAM_CLASSES = tl.constexpr(state.CLASSES), tl.constexpr(state.NGRAM_CLASSES)
_DRAFT_BINS, _ALONE = tl.constexpr(state.DRAFT_BINS), tl.constexpr(state.ALONE)
_CEILING, _LENGTH_BINS = tl.constexpr(state.CEILING), tl.constexpr(state.LENGTH_BINS)
_OWN_TEXT = tl.constexpr(OWN_TEXT)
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


def _with_support(prior: int, support: int) -> int:
    """The draft's silence counts against a token. Its support is one more chance to be right."""
    return max(UNIT - (UNIT - prior) * (UNIT - support) // UNIT if support else prior**2 // UNIT, 1)


def reference(
    calibrated_probs: np.ndarray,  # out, as `cond_probs`
    ngram_probs: np.ndarray,  # out, as `branches.priors`
    calibration: CalibrationState,
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx; with -1, nothing is written
    ids: np.ndarray,  # [requests, depth, candidates]; the depth is 0 without a draft pass
    cond_probs: np.ndarray,  # [requests, depth, 1 or predecessors, candidates], contiguous
    branches: Branches,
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
            stated = _clip(cond_probs[request, step, column, candidate])
            kind = state.NGRAM_CLASSES + int(np.sqrt(stated) * np.float32(state.DRAFT_BINS - 0.01))
            kind += offset + min(step, state.DRAFT_DEPTHS - 1) * state.DRAFT_BINS
            prob = min(stated * hit_ratio(calibration, kind) * req_scale, state.CEILING)
            calibrated_probs[request, step, column, candidate] = prob
            if column == 0:
                index = calibration.first_drafted + step * calibration.candidates + candidate
                token = ids[request, step, candidate]
                predict(calibration, req_idx, index, token, kind, int(stated * UNIT))

        ngram_probs[request] = 0
        calibration.ngram_only_probs[req_idx] = 0
        for branch, tokens in enumerate(branches.token_ids[request]):
            num_supported = ids.shape[1]
            if calibration.form == state.CHAIN:  # It has no say after lookup has left it.
                num_supported = min(count_followed(ids[request, :, 0], tokens) + 1, num_supported)
            first_bin = (branches.forks[request, branch, 2] - OWN_TEXT) * state.LENGTH_BINS
            for step, token in enumerate(tokens):
                index = branch * calibration.nodes + step
                predictions[0, index] = token
                prior = branches.priors[request, branch, step]
                if not prior:
                    continue
                length_bin = first_bin + branches.length_bins[request, branch, step]
                kind = offset + length_bin * (state.ALONE + 1)
                prob = predict(calibration, req_idx, index, token, kind + state.ALONE, prior)
                if branch == 0:
                    calibration.ngram_only_probs[req_idx, step] = prob
                if step < num_supported:
                    support = _support(token, ids[request, step], cond_probs[request, step])
                    level = (support > calibration.support_floors).sum()
                    prior = _with_support(prior, calibration.supports[level])
                    index = calibration.num_branches * calibration.nodes
                    index += branch * calibration.shared + step
                    prob = predict(calibration, req_idx, index, token, kind + level, prior)
                ngram_probs[request, branch, step] = prob


@triton.jit
def _predict(place, tokens, classes, priors, exists, SIZE: tl.constexpr):
    tl.store(place, tokens, exists)
    tl.store(place + SIZE, classes, exists)
    tl.store(place + 2 * SIZE, priors, exists)


@triton.jit
def _calibrated(hit_counts, classes, priors):
    ratio = load_ratio(hit_counts, classes, priors > 0, _PRIOR)
    return tl.minimum(priors.to(tl.float32) / _UNIT * ratio, _CEILING)


@triton.jit
def _kernel(
    calibrated_probs,
    ngram_probs,
    ngram_only_probs,
    predictions,
    predicted_at,
    hit_counts,
    req_hit_counts,
    support_floors,
    supports,
    draft_idx_mapping,
    ids,
    cond_probs,
    token_ids,
    priors,
    length_bins,
    forks,
    total_len,
    temperatures,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    NUM_BRANCHES: tl.constexpr,
    SHARED: tl.constexpr,
    DRAFT_DEPTH: tl.constexpr,
    FIRST_DRAFTED: tl.constexpr,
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

    depth = step[:, None, None]
    column = tl.arange(0, BLOCK_COLUMNS)[None, :, None]
    choice = tl.arange(0, BLOCK_COUNT)[None, None, :]
    drafted = predictions + FIRST_DRAFTED + depth * COUNT + choice + 0 * column
    is_prediction = (depth < DRAFT_DEPTH) & (column == 0) & (choice < COUNT)
    if DEPTH == 0:
        _predict(drafted, 0, 0, 0, is_prediction, SIZE)
    else:
        row = request * DEPTH + depth
        is_entry = (depth < DEPTH) & (column < COLUMNS) & (choice < COUNT)
        entry = (row * COLUMNS + column) * COUNT + choice
        tokens = tl.load(ids + row * COUNT + choice + 0 * column, is_entry, -2)
        weights = tl.load(cond_probs + entry, is_entry, 0.0)
        weights = tl.where(weights > 0, tl.minimum(weights, 1.0), 0.0)  # NaN too becomes 0.
        bins = (tl.sqrt_rn(weights) * (_DRAFT_BINS - 0.01)).to(tl.int64) + _NGRAM_CLASSES + offset
        bins += tl.minimum(depth, _DRAFT_DEPTHS - 1) * _DRAFT_BINS
        _predict(drafted, tokens, bins, (weights * _UNIT).to(tl.int64), is_prediction, SIZE)
        own = req_hit_counts + 2 * req_idx
        req_scale = tl.minimum((tl.load(own) + _PRIOR) / (tl.load(own + 1) + _PRIOR), 1.0)
        scaled = weights * load_ratio(hit_counts, bins, is_entry, _PRIOR) * req_scale
        tl.store(calibrated_probs + entry, tl.minimum(scaled, _CEILING), is_entry)

    is_node = step < NODES
    for branch in range(NUM_BRANCHES):
        place = request * NUM_BRANCHES + branch
        ngram_ids = tl.load(token_ids + place * NODES + step, is_node, -1)
        prior = tl.load(priors + place * NODES + step, is_node, 0)
        first_bin = (tl.load(forks + 3 * place + 2) - _OWN_TEXT) * _LENGTH_BINS
        length_bin = first_bin + tl.load(length_bins + place * NODES + step, is_node, 0)
        kind = offset + length_bin * (_ALONE + 1)
        alone = tl.where(prior > 0, kind + _ALONE, 0)
        _predict(predictions + branch * NODES + step, ngram_ids, alone, prior, is_node, SIZE)
        probs = _calibrated(hit_counts, alone, prior)
        tl.store(ngram_only_probs + req_idx * NODES + step, probs, is_node & (branch == 0))

        again = predictions + NUM_BRANCHES * NODES + branch * SHARED + step
        if DEPTH == 0:
            _predict(again, 0, 0, 0, step < SHARED, SIZE)
        else:
            is_shared = (step < SHARED) & (prior > 0)
            if FORM == _CHAIN:
                chain, found = ids + request * DEPTH * COUNT, token_ids + place * NODES
                is_shared &= step <= load_followed(chain, COUNT, found, SHARED, BLOCK_SHARED)
            agreeing = tl.where(tokens == ngram_ids[:, None, None], weights, 0.0)
            support = tl.sum(tl.sum(agreeing, 2), 1) / COLUMNS
            level = tl.zeros_like(kind)
            for floor in tl.static_range(_ALONE - 1):
                level += (support > tl.load(support_floors + floor)).to(tl.int64)
            either = _UNIT - (_UNIT - prior) * (_UNIT - tl.load(supports + level)) // _UNIT
            prior = tl.maximum(tl.where(level > 0, either, prior * prior // _UNIT), 1) * is_shared
            kind = (kind + level) * is_shared
            _predict(again, ngram_ids * is_shared, kind, prior, step < SHARED, SIZE)
            probs = tl.where(is_shared, _calibrated(hit_counts, kind, prior), probs)
        tl.store(ngram_probs + place * NODES + step, probs, is_node)


def launch(
    calibration: CalibrationState, cond_probs: torch.Tensor, branches: Branches, **others: Any
) -> None:
    requests, depth, columns, _ = cond_probs.shape
    steps = max(calibration.nodes, calibration.draft_depth)
    block_columns = triton.next_power_of_2(columns)
    block_count = triton.next_power_of_2(calibration.candidates)
    block_steps = max(_PROBS_PER_PROGRAM // (block_columns * block_count), 1)
    block_steps = min(block_steps, triton.next_power_of_2(steps))
    _kernel[requests, triton.cdiv(steps, block_steps)](
        **others,
        **calibration.arguments_for(_kernel),
        **branches._asdict(),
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
