"""The kernels that learn from the text. `dflash_kernels` has the specification of each."""

import numpy as np
import torch

from dflash_kernels.calibration.state import (
    ALONE,
    BRANCH_PRIOR,
    CEILING,
    CLASSES,
    DRAFT_BINS,
    FIRST_BRANCH_CLASS,
    MAX_COUNT,
    MAX_NGRAM_BRANCHES,
    NGRAM_CLASSES,
    PRIOR,
    REQ_DECAY,
    UNIT,
    CalibrationState,
)
from dflash_plugin.cpu.native.lang import Floats, Ints, helper
from dflash_plugin.cpu.native.launch import Kernel

Tensor = torch.Tensor


@helper
def _ratio(hit_counts: Ints, kind: int) -> np.float32:
    return np.float32(hit_counts[2 * kind] + PRIOR) / np.float32(hit_counts[2 * kind + 1] + PRIOR)


@Kernel
def _update_calibration(
    hit_counts: Ints,
    req_hit_counts: Floats,
    predictions: Ints,
    predicted_at: Ints,
    prediction_steps: Ints,
    draft_idx_mapping: Ints,
    all_token_ids: Ints,
    total_len: Ints,
    requests: int,
    size: int,
    nodes: int,
    first_drafted: int,
    candidates: int,
    max_length: int,
) -> None:
    for is_own in range(2):  # A request's own tally is measured against the updated common one.
        for request in range(requests):
            req_idx = draft_idx_mapping[request]
            if req_idx < 0:
                continue
            tokens = predictions + req_idx * 3 * size
            start, followed = predicted_at[req_idx], 0
            text, known = all_token_ids + req_idx * max_length, total_len[req_idx] - start
            while (
                followed < min(nodes, known)
                and tokens[followed] == text[min(start + followed, max_length - 1)]
            ):
                followed += 1
            hits = expected = np.float32(0)
            first = first_drafted if is_own else 0
            end = first_drafted + candidates if is_own else size
            for i in range(first, end):
                step, kind, fixed_prior = (
                    prediction_steps[i],
                    tokens[size + i],
                    tokens[2 * size + i],
                )
                if fixed_prior and step < known and (i >= first_drafted or step <= followed):
                    is_hit = UNIT if tokens[i] == text[min(start + step, max_length - 1)] else 0
                    if is_own:
                        hits, expected = (
                            hits + is_hit,
                            expected + fixed_prior * _ratio(hit_counts, kind),
                        )
                    else:
                        hit_counts[2 * kind] += is_hit
                        hit_counts[2 * kind + 1] += fixed_prior
            if is_own:
                req_hit_counts[2 * req_idx] = req_hit_counts[2 * req_idx] * REQ_DECAY + hits
                req_hit_counts[2 * req_idx + 1] = (
                    req_hit_counts[2 * req_idx + 1] * REQ_DECAY + expected
                )
        for kind in range(0 if is_own else 2 * CLASSES):
            if hit_counts[2 * kind + 1] > MAX_COUNT:
                hit_counts[2 * kind] >>= 1
                hit_counts[2 * kind + 1] >>= 1


@helper
def _place(predictions: Ints, size: int, i: int, token: int, kind: int, prior: np.float32) -> None:
    predictions[i], predictions[size + i], predictions[2 * size + i] = (
        token,
        kind,
        int(prior * UNIT),
    )


@Kernel
def _calibrate_probs(
    weighed: Floats,
    probs: Floats,
    alone: Floats,
    predictions: Ints,
    predicted_at: Ints,
    hit_counts: Ints,
    req_hit_counts: Floats,
    match_classes: Ints,
    support_floors: Floats,
    ngram_priors: Floats,
    draft_idx_mapping: Ints,
    ids: Ints,
    cond_probs: Floats,
    ngram_token_ids: Ints,
    match_lens: Ints,
    total_len: Ints,
    temperatures: Floats,
    requests: int,
    depth: int,
    columns: int,
    count: int,
    nodes: int,
    shared: int,
    learnt: int,
    size: int,
    is_lattice: int,
) -> None:
    for request in range(requests):
        req_idx = draft_idx_mapping[request]
        if req_idx < 0:
            continue
        own, offset = predictions + req_idx * 3 * size, CLASSES * (temperatures[req_idx] > 0)
        predicted_at[req_idx] = total_len[req_idx]
        for i in range(nodes, size):
            _place(own, size, i, 0, 0, np.float32(0))
        req_scale = min(
            (req_hit_counts[2 * req_idx] + PRIOR) / (req_hit_counts[2 * req_idx + 1] + PRIOR), 1
        )
        for step in range(depth):
            row = request * depth + step
            first_class = NGRAM_CLASSES + DRAFT_BINS * (step > 0 and not is_lattice) + offset
            for i in range(columns * count):
                prior = cond_probs[row * columns * count + i]
                prior = min(prior, np.float32(1)) if prior > 0 else np.float32(0)
                kind = first_class + int(np.sqrt(prior) * np.float32(DRAFT_BINS - 0.01))
                weighed[row * columns * count + i] = min(
                    prior * _ratio(hit_counts, kind) * req_scale, CEILING
                )
                if step < learnt and i < count:
                    _place(
                        own,
                        size,
                        nodes + shared + step * count + i,
                        ids[row * count + i],
                        kind,
                        prior,
                    )

        for step in range(nodes):
            token, kind = (
                ngram_token_ids[request * nodes + step],
                match_classes[match_lens[request] + step],
            )
            prior = ngram_priors[kind + ALONE] if match_lens[request] else np.float32(0)
            _place(own, size, step, token, kind + ALONE + offset, prior)
            ngram_prob = alone[req_idx * nodes + step] = min(
                prior * _ratio(hit_counts, kind + ALONE + offset), CEILING
            )
            if step < depth:
                row, support = request * depth + step, 0.0
                for i in range(count):
                    for column in range(columns if ids[row * count + i] == token else 0):
                        weight = cond_probs[(row * columns + column) * count + i]
                        support += weight / columns if weight > 0 else 0
                for i in range(ALONE - 1):
                    if support > support_floors[i]:
                        kind += 1
                prior = ngram_priors[kind] if match_lens[request] else np.float32(0)
                _place(own, size, nodes + step, token, kind + offset, prior)
                ngram_prob = min(prior * _ratio(hit_counts, kind + offset), CEILING)
            probs[request * nodes + step] = ngram_prob


def update_calibration(
    calibration: CalibrationState,
    draft_idx_mapping: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    _update_calibration(
        hit_counts=calibration.hit_counts,
        req_hit_counts=calibration.req_hit_counts,
        predictions=calibration.predictions,
        predicted_at=calibration.predicted_at,
        prediction_steps=calibration.prediction_steps,
        draft_idx_mapping=draft_idx_mapping,
        all_token_ids=all_token_ids,
        total_len=total_len,
        requests=len(draft_idx_mapping),
        size=calibration.size,
        nodes=calibration.nodes,
        first_drafted=calibration.first_drafted,
        candidates=calibration.candidates,
        max_length=all_token_ids.shape[1],
    )


def calibrate_probs(
    calibrated_probs: Tensor,
    ngram_probs: Tensor,
    calibration: CalibrationState,
    draft_idx_mapping: Tensor,
    ids: Tensor,
    cond_probs: Tensor,
    ngram_token_ids: Tensor,
    match_lens: Tensor,
    total_len: Tensor,
    temperatures: Tensor,
) -> None:
    _calibrate_probs(
        weighed=calibrated_probs,
        probs=ngram_probs,
        alone=calibration.ngram_probs,
        predictions=calibration.predictions,
        predicted_at=calibration.predicted_at,
        hit_counts=calibration.hit_counts,
        req_hit_counts=calibration.req_hit_counts,
        match_classes=calibration.match_classes,
        support_floors=calibration.support_floors,
        ngram_priors=calibration.ngram_priors,
        draft_idx_mapping=draft_idx_mapping,
        ids=ids,
        cond_probs=cond_probs,
        ngram_token_ids=ngram_token_ids,
        match_lens=match_lens,
        total_len=total_len,
        temperatures=temperatures,
        requests=cond_probs.shape[0],
        depth=cond_probs.shape[1],
        columns=cond_probs.shape[2],
        count=cond_probs.shape[3],
        nodes=calibration.nodes,
        shared=calibration.shared,
        learnt=calibration.learnt,
        size=calibration.size,
        is_lattice=calibration.is_lattice,
    )


@Kernel
def _score_ngram_branches(
    ids: Ints,
    cond_probs: Floats,
    predictions: Ints,
    hit_counts: Ints,
    first_probs: Floats,
    match_classes: Ints,
    ngram_priors: Floats,
    draft_idx_mapping: Ints,
    ngram_token_ids: Ints,
    match_lens: Ints,
    temperatures: Floats,
    requests: int,
    nodes: int,
    first_branch: int,
    size: int,
) -> None:
    for request in range(requests):
        req_idx = draft_idx_mapping[request]
        if req_idx < 0:
            continue
        own_ids = ids + request * nodes * MAX_NGRAM_BRANCHES
        own_edges = cond_probs + request * nodes * MAX_NGRAM_BRANCHES * MAX_NGRAM_BRANCHES
        for i in range(nodes * MAX_NGRAM_BRANCHES):
            own_ids[i] = -1
        for i in range(nodes * MAX_NGRAM_BRANCHES * MAX_NGRAM_BRANCHES):
            own_edges[i] = 0.0
        offset = CLASSES if temperatures[req_idx] > 0 else 0
        for branch in range(1, MAX_NGRAM_BRANCHES):
            match = match_lens[branch * requests + request]
            if not match:
                continue
            copy = ngram_token_ids + (branch * requests + request) * nodes
            is_tied = 1 if match == match_lens[request] else 0
            kind = (
                FIRST_BRANCH_CLASS + ((branch - 1) * 3 + min(match, 3) - 1) * 2 + is_tied + offset
            )
            prior = np.float32(BRANCH_PRIOR)
            _place(
                predictions + req_idx * 3 * size,
                size,
                first_branch + branch - 1,
                copy[0],
                kind,
                prior,
            )
            first_fails = 1 - first_probs[req_idx * nodes]
            own_ids[branch] = copy[0]
            own_edges[branch] = min(prior * _ratio(hit_counts, kind) / first_fails, CEILING)
            for step in range(1, nodes):
                kind = match_classes[match + step] + ALONE
                ngram_prob = ngram_priors[kind] * _ratio(hit_counts, kind + offset)
                own_ids[step * MAX_NGRAM_BRANCHES + branch] = copy[step]
                own_edges[(step * MAX_NGRAM_BRANCHES + branch) * MAX_NGRAM_BRANCHES + branch] = min(
                    ngram_prob, CEILING
                )


def score_ngram_branches(
    ids: Tensor,
    cond_probs: Tensor,
    calibration: CalibrationState,
    draft_idx_mapping: Tensor,
    ngram_token_ids: Tensor,
    match_lens: Tensor,
    temperatures: Tensor,
) -> None:
    _score_ngram_branches(
        ids=ids,
        cond_probs=cond_probs,
        predictions=calibration.predictions,
        hit_counts=calibration.hit_counts,
        first_probs=calibration.ngram_probs,
        match_classes=calibration.match_classes,
        ngram_priors=calibration.ngram_priors,
        draft_idx_mapping=draft_idx_mapping,
        ngram_token_ids=ngram_token_ids,
        match_lens=match_lens,
        temperatures=temperatures,
        requests=len(draft_idx_mapping),
        nodes=calibration.nodes,
        first_branch=calibration.first_branch,
        size=calibration.size,
    )


@Kernel
def _count_first_token_hits(
    counts: Ints,
    last_predicted_ids: Ints,
    predicted_at: Ints,
    predicted_ids: Ints,
    draft_idx_mapping: Ints,
    all_token_ids: Ints,
    total_len: Ints,
    requests: int,
    predicted_stride: int,
    max_length: int,
) -> None:
    for request in range(requests):
        req_idx = draft_idx_mapping[request]
        if req_idx < 0:
            continue
        position = predicted_at[req_idx]
        if position < min(total_len[req_idx], max_length):
            counts[1] += 1
            if all_token_ids[req_idx * max_length + position] == last_predicted_ids[req_idx]:
                counts[0] += 1
        last_predicted_ids[req_idx] = predicted_ids[request * predicted_stride]
        predicted_at[req_idx] = total_len[req_idx]


def count_first_token_hits(
    counts: Tensor,
    last_predicted_ids: Tensor,
    predicted_at: Tensor,
    predicted_ids: Tensor,
    draft_idx_mapping: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    _count_first_token_hits(
        counts=counts,
        last_predicted_ids=last_predicted_ids,
        predicted_at=predicted_at,
        predicted_ids=predicted_ids,
        draft_idx_mapping=draft_idx_mapping,
        all_token_ids=all_token_ids,
        total_len=total_len,
        requests=len(draft_idx_mapping),
        predicted_stride=predicted_ids.stride(0),
        max_length=all_token_ids.stride(0),
    )
