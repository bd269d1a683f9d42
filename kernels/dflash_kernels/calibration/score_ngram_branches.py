"""Makes lookup's further branches into candidates for a tree, and records them as predictions.

They become a lattice in which each candidate follows only its own branch, and their probabilities
assume that the first branch fails. Column 0 is empty: a tree gets that branch separately.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.calibration import state
from dflash_kernels.calibration.state import (
    CalibrationState,
    branch_class,
    hit_ratio,
    load_ratio,
    predict,
)
from dflash_kernels.op import HostOp

_UNIT, _PRIOR = tl.constexpr(state.UNIT), tl.constexpr(state.PRIOR)
_CLASSES, _ALONE = tl.constexpr(state.CLASSES), tl.constexpr(state.ALONE)
_CEILING, _BRANCHES = tl.constexpr(state.CEILING), tl.constexpr(state.MAX_NGRAM_BRANCHES)
_FIRST_BRANCH_CLASS = tl.constexpr(state.FIRST_BRANCH_CLASS)
_BRANCH_PRIOR = tl.constexpr(state.BRANCH_PRIOR)


def reference(
    ids: np.ndarray,  # out [requests, nodes, branches]
    cond_probs: np.ndarray,  # out [requests, nodes, branches, branches]
    calibration: CalibrationState,  # `calibrate_probs` has just rated the first branch.
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx; with -1, nothing is written
    ngram_token_ids: np.ndarray,  # [branches, requests, nodes]
    match_lens: np.ndarray,  # [branches, requests]
    temperatures: np.ndarray,  # [max_num_reqs]
) -> None:
    for request, req_idx in enumerate(draft_idx_mapping):
        if req_idx < 0:
            continue
        ids[request] = -1
        cond_probs[request] = 0
        offset = state.CLASSES if temperatures[req_idx] > 0 else 0
        first_fails = 1 - calibration.ngram_only_probs[req_idx, 0]
        for branch in np.flatnonzero(match_lens[1:, request]) + 1:
            match_len, tokens = match_lens[branch, request], ngram_token_ids[branch, request]
            kind = branch_class(branch, match_len, match_len == match_lens[0, request]) + offset
            index = calibration.first_branch + branch - 1
            prior = np.float32(state.BRANCH_PRIOR)
            prob = predict(calibration, req_idx, index, tokens[0], kind, prior)
            ids[request, 0, branch] = tokens[0]
            cond_probs[request, 0, 0, branch] = min(prob / first_fails, state.CEILING)
            for step in range(1, calibration.nodes):
                kind = calibration.match_classes[match_len + step] + state.ALONE
                prob = calibration.ngram_priors[kind] * hit_ratio(calibration, kind + offset)
                ids[request, step, branch] = tokens[step]
                cond_probs[request, step, branch, branch] = min(prob, state.CEILING)


@triton.jit
def _kernel(
    ids,
    cond_probs,
    predictions,
    hit_counts,
    ngram_only_probs,
    match_classes,
    ngram_priors,
    draft_idx_mapping,
    ngram_token_ids,
    match_lens,
    temperatures,
    NODES: tl.constexpr,
    FIRST_BRANCH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
):
    request, requests = tl.program_id(0), tl.num_programs(0)
    req_idx = tl.load(draft_idx_mapping + request)
    if req_idx < 0:
        return
    offset = tl.where(tl.load(temperatures + req_idx) > 0, _CLASSES, 0)
    branch = tl.arange(0, _BRANCHES)
    match = tl.load(match_lens + branch * requests + request)
    is_branch = (branch > 0) & (match > 0)
    is_tied = (match == tl.load(match_lens + request)).to(tl.int64)
    kind = (
        _FIRST_BRANCH_CLASS + ((branch - 1) * 3 + tl.minimum(match, 3) - 1) * 2 + is_tied + offset
    )
    ngram_token_ids += (branch * requests + request) * NODES
    prediction = predictions + req_idx * 3 * SIZE + FIRST_BRANCH + branch - 1
    tl.store(prediction, tl.load(ngram_token_ids), is_branch)
    tl.store(prediction + SIZE, kind, is_branch)
    tl.store(
        prediction + 2 * SIZE, tl.full([_BRANCHES], _BRANCH_PRIOR * _UNIT, tl.float32), is_branch
    )
    first = _BRANCH_PRIOR * load_ratio(hit_counts, kind, is_branch, _PRIOR)
    first /= 1 - tl.load(ngram_only_probs + req_idx * NODES)

    step = tl.arange(0, BLOCK_NODES)[:, None]
    is_offered = (step < NODES) & is_branch[None, :]
    place = (request * NODES + step) * _BRANCHES
    tl.store(
        ids + place + branch[None, :], tl.load(ngram_token_ids + step, is_offered, -1), step < NODES
    )
    classes = tl.load(match_classes + match[None, :] + step, is_offered, 0) + _ALONE
    later = tl.load(ngram_priors + classes, is_offered, 0.0)
    later *= load_ratio(hit_counts, classes + offset, is_offered, _PRIOR)
    probs = tl.minimum(tl.where(step == 0, first[None, :], later), _CEILING)
    before = tl.where(step == 0, 0, branch[None, :])
    for column in tl.static_range(_BRANCHES):
        weights = tl.where(is_offered & (before == column), probs, 0.0)
        tl.store(cond_probs + (place + column) * _BRANCHES + branch[None, :], weights, step < NODES)


def launch(calibration: CalibrationState, draft_idx_mapping: torch.Tensor, **others: Any) -> None:
    _kernel[(len(draft_idx_mapping),)](
        **others,
        **calibration.arguments_for(_kernel),
        draft_idx_mapping=draft_idx_mapping,
        BLOCK_NODES=triton.next_power_of_2(calibration.nodes),
        num_warps=1,
    )


score_ngram_branches = HostOp(launch, reference)
