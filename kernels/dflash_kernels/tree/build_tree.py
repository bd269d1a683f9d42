"""Builds the tree of the most probable paths, best first.

Row 0 of a tree is its root, and node i is row i + 1. Nodes come in descending path probability,
so parents precede children and every prefix is the best tree of its size. Ties go to the earlier
parent, then to the earlier candidate, and then to lookup's earlier branch.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.calibration.state import CEILING
from dflash_kernels.matches.branches import DRAFT, Branches
from dflash_kernels.op import HostOp

MAX_CHILDREN = 63  # Candidates and lookup's branches have one bit each of an int64.
MAX_CANDIDATES = MAX_CHILDREN - 1
_CEILING, _DRAFT = tl.constexpr(CEILING), tl.constexpr(DRAFT)


def _add_ngrams(weights: np.ndarray, shares: np.ndarray) -> None:
    """Lookup's tokens get their own probabilities, and the other candidates share what is left."""
    one, total, replaced = np.float32(1), shares.sum(), weights[shares > 0].sum()
    others, scale = max(one - replaced, np.float32(1e-3)), min(np.float32(CEILING) / total, one)
    for column, weight in enumerate(weights):
        rest = min(weight / others, one) * (one - min(total, np.float32(CEILING)))
        weights[column] = shares[column] * scale if shares[column] > 0 else rest


def reference(
    tokens: np.ndarray,  # out [requests, nodes]: -1 past the last node
    parents: np.ndarray,  # out [max_num_reqs, nodes]: the parent's row
    probs: np.ndarray,  # out [max_num_reqs, nodes]: the path's probability
    sources: np.ndarray,  # out [max_num_reqs, nodes]: what offered the node
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    branching: np.ndarray,  # [max_num_reqs]: false builds a chain
    ids: np.ndarray,  # [requests, depth, candidates]; the depth may be 0
    cond_probs: np.ndarray,  # [requests, depth, predecessor, candidates]: probabilities
    branches: Branches,  # Lookup's.
    ngram_probs: np.ndarray,  # As `branches.priors`: of each token, given those before it.
    p_min: float,  # No node is less probable than this, given its parent.
    n_min: int,  # A tree that is not this deep is dropped.
    is_chain: bool,  # Candidates follow only the first one of the depth before.
) -> None:
    nodes, count = tokens.shape[1], ids.shape[2]
    tokens[:] = -1
    for request, req_idx in enumerate(draft_idx_mapping):
        if req_idx < 0:
            continue
        # By row: the path probabilities of its children that are not in the tree, and their best.
        children = np.zeros((nodes, count + ngram_probs.shape[1]), np.float32)
        best = np.zeros(nodes, np.float32)
        depths = np.zeros(nodes + 1, np.int64)
        owners = np.full(children.shape, -1)  # The branch that offers a child.
        shares = np.zeros_like(children[0])
        prob, column, branch, size = np.float32(1), 0, 0, 0
        for row in range(nodes):
            depth, weights = depths[row], children[row]
            drafted = 0 if depth >= ids.shape[1] or (is_chain and column > 0) else count
            for candidate in range(drafted):
                weights[candidate] = cond_probs[
                    request, depth, column * (column < count), candidate
                ]
            shares[:] = 0
            for other in range(ngram_probs.shape[1] if branch >= 0 else 0):
                fork = branches.forks[request, other]
                follows = other == branch or (fork[0] == branch and fork[1] == depth)
                if follows and ngram_probs[request, other, depth] > 0:
                    own = count + other
                    for candidate in range(drafted):
                        if (
                            ids[request, depth, candidate]
                            == branches.token_ids[request, other, depth]
                        ):
                            own = min(own, candidate)
                    shares[own], owners[row, own] = ngram_probs[request, other, depth], other
            if shares.any():
                _add_ngrams(weights, shares)
            for candidate, weight in enumerate(weights):
                # A leaf would end a request's only path.
                goes_on = not is_chain or candidate == 0 or owners[row, candidate] >= 0
                is_open = weight >= np.float32(p_min) and (goes_on or branching[req_idx])
                weights[candidate] = prob * weight if is_open else 0
            best[row] = weights.max()

            parent = int(best.argmax()) if branching[req_idx] else row
            prob, column = best[parent], int(children[parent].argmax())
            if not prob > 0:
                break
            children[parent, column] = 0
            best[parent] = children[parent].max()
            branch, step = owners[parent, column], depths[parent]
            if branch >= 0:
                tokens[request, row] = branches.token_ids[request, branch, step]
            else:
                tokens[request, row] = ids[request, step, column]
            parents[req_idx, row] = parent
            probs[req_idx, row] = prob
            sources[req_idx, row] = branches.forks[request, branch, 2] if branch >= 0 else DRAFT
            depths[row + 1] = step + 1
            size += 1
        unused = size if depths.max() >= n_min else 0
        tokens[request, unused:] = -1
        parents[req_idx, unused:] = 0
        probs[req_idx, unused:] = 0
        sources[req_idx, unused:] = DRAFT


@triton.jit
def _best_child(
    given,
    prob,
    place,
    taken,
    DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A node's best child outside `taken`. A place is depth << 12 | column << 4 | branch + 1."""
    ids, cond_probs, strides, lasts, lookup, p_min = given
    last_parent, last_child = lasts  # Among the candidates.
    token_ids, ngram_probs, others, fork_branches, fork_depths = lookup
    depth, before, branch = place >> 12, place >> 4 & 255, (place & 15) - 1
    lane = tl.arange(0, BLOCK)
    drafted = (lane < COUNT) & (depth < DEPTH) & (before <= last_parent)
    row = cond_probs + depth * strides[0] + tl.where(before < COUNT, before, 0) * strides[1]
    weights = tl.load(row + lane, drafted, 0.0)
    owners = tl.full([BLOCK], -1, tl.int32)
    if (branch >= 0) & (depth < NODES):
        follows = (others == branch) | ((fork_branches == branch) & (fork_depths == depth))
        offered = tl.load(ngram_probs + others * NODES + depth, follows, 0.0)
        total = tl.sum(offered, 0)
        if total > 0:
            next_ids = tl.load(token_ids + others * NODES + depth, offered > 0, -3)
            same = tl.load(ids + depth * COUNT + lane, drafted, -2)[:, None] == next_ids[None, :]
            own = tl.min(tl.where(same, lane[:, None], COUNT + others[None, :]), 0)
            is_own = (lane[:, None] == own[None, :]) & (offered[None, :] > 0)
            owners = tl.max(tl.where(is_own, others[None, :], -1), 1)
            shares = tl.sum(tl.where(is_own, offered[None, :], 0.0), 1)
            shares *= tl.minimum(tl.div_rn(tl.full([], _CEILING, tl.float32), total), 1.0)
            rest = tl.maximum(1 - tl.sum(tl.where(owners >= 0, weights, 0.0), 0), 1e-3)
            left = tl.minimum(tl.div_rn(weights, tl.zeros_like(weights) + rest), 1.0)
            weights = tl.where(owners >= 0, shares, left * (1 - tl.minimum(total, _CEILING)))
    is_open = (weights >= p_min) & (taken >> lane.to(tl.int64) & 1 == 0)
    is_open &= (lane <= last_child) | (owners >= 0)
    best, column = tl.max(tl.where(is_open, prob * weights, 0.0), 0, return_indices=True)
    owner = tl.sum(tl.where(lane == column, owners + 1, 0), 0)
    return best, ((depth + 1) << 12 | column << 4 | owner).to(tl.int32)


@triton.jit
def _kernel(
    tokens,
    parents,
    probs,
    sources,
    draft_idx_mapping,
    branching,
    ids,
    cond_probs,
    request_stride,
    depth_stride,
    column_stride,
    token_ids,
    forks,
    ngram_probs,
    p_min,
    n_min,
    NUM_BRANCHES: tl.constexpr,
    IS_CHAIN: tl.constexpr,
    DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_BRANCHES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    request = tl.program_id(0)
    req_idx = tl.load(draft_idx_mapping + request)
    rows = tl.arange(0, BLOCK_ROWS)
    is_node = (rows > 0) & (rows <= NODES)
    if req_idx < 0:
        tl.store(tokens + request * NODES + rows - 1, -1, is_node)
        return
    ids += request * DEPTH * COUNT
    cond_probs += request * request_stride
    token_ids += request * NUM_BRANCHES * NODES
    ngram_probs += request * NUM_BRANCHES * NODES
    forks += request * NUM_BRANCHES * 3
    others = tl.arange(0, BLOCK_BRANCHES)
    fork_branches = tl.load(forks + 3 * others, others < NUM_BRANCHES, -1).to(tl.int32)
    fork_depths = tl.load(forks + 3 * others + 1, others < NUM_BRANCHES, 0).to(tl.int32)
    lookup = (token_ids, ngram_probs, others, fork_branches, fork_depths)
    branches = tl.load(branching + req_idx) != 0
    lasts = (0, tl.where(branches, COUNT, 0)) if IS_CHAIN else (BLOCK, COUNT)
    given = (ids, cond_probs, (depth_stride, column_stride), lasts, lookup, p_min)

    # Each row offers its best child not yet taken.
    row_probs, places = tl.where(rows == 0, 1.0, 0.0), tl.where(rows == 0, 1, 0)
    row_parents, taken = tl.zeros([BLOCK_ROWS], tl.int32), tl.zeros([BLOCK_ROWS], tl.int64)
    offers, offered = tl.zeros([BLOCK_ROWS], tl.float32), tl.zeros([BLOCK_ROWS], tl.int32)
    prob, place = tl.full([], 1, tl.float32), tl.full([], 1, tl.int32)
    for row in range(NODES):
        if prob > 0:
            none_taken = tl.zeros([], tl.int64)
            offer, child = _best_child(given, prob, place, none_taken, DEPTH, COUNT, NODES, BLOCK)
            offers = tl.where(rows == row, offer, tl.where(branches, offers, 0.0))
            offered = tl.where(rows == row, child, offered)
            prob, parent = tl.max(offers, 0, return_indices=True)
            is_parent, is_new = rows == parent, rows == tl.where(prob > 0, row + 1, -1)
            place = tl.sum(tl.where(is_parent, offered, 0), 0).to(tl.int32)
            row_probs, places = tl.where(is_new, prob, row_probs), tl.where(is_new, place, places)
            row_parents = tl.where(is_new, parent, row_parents).to(tl.int32)
            taken |= is_parent.to(tl.int64) << (place >> 4 & 63).to(tl.int64)
            its_prob = tl.sum(tl.where(is_parent, row_probs, 0.0), 0)
            its_place = tl.sum(tl.where(is_parent, places, 0), 0)
            its_taken = tl.sum(tl.where(is_parent, taken, 0), 0)
            offer, child = _best_child(
                given, its_prob, its_place, its_taken, DEPTH, COUNT, NODES, BLOCK
            )
            offers = tl.where(is_parent, offer, offers)
            offered = tl.where(is_parent, child, offered)

    kept = is_node & (row_probs > 0) & (tl.max(places, 0) >> 12 >= n_min)
    step, branch = (places >> 12) - 1, (places & 15) - 1
    on_ngram = kept & (branch >= 0)
    drafted = tl.load(ids + step * COUNT + (places >> 4 & 255), kept & ~on_ngram, -1)
    token = tl.where(on_ngram, tl.load(token_ids + branch * NODES + step, on_ngram, -1), drafted)
    tl.store(tokens + request * NODES + rows - 1, token, is_node)
    tl.store(parents + req_idx * NODES + rows - 1, tl.where(kept, row_parents, 0), is_node)
    tl.store(probs + req_idx * NODES + rows - 1, tl.where(kept, row_probs, 0.0), is_node)
    source = tl.load(forks + 3 * branch + 2, on_ngram, _DRAFT)
    tl.store(sources + req_idx * NODES + rows - 1, source, is_node)


def launch(
    tokens: torch.Tensor,
    ids: torch.Tensor,
    cond_probs: torch.Tensor,
    branches: Branches,
    p_min: float,
    is_chain: bool,
    **others: Any,
) -> None:
    (requests, nodes), (_, depth, count) = tokens.shape, ids.shape
    num_branches = branches.forks.shape[1]
    _kernel[(requests,)](
        tokens=tokens,
        **others,
        ids=ids,
        cond_probs=cond_probs,
        request_stride=cond_probs.stride(0),
        depth_stride=cond_probs.stride(1),
        column_stride=cond_probs.stride(2),
        token_ids=branches.token_ids,
        forks=branches.forks,
        p_min=float(p_min),
        NUM_BRANCHES=num_branches,
        IS_CHAIN=is_chain,
        DEPTH=depth,
        COUNT=count,
        NODES=nodes,
        BLOCK=triton.next_power_of_2(count + num_branches),
        BLOCK_BRANCHES=triton.next_power_of_2(num_branches),
        BLOCK_ROWS=triton.next_power_of_2(nodes + 1),
        num_warps=1,
    )


build_tree = HostOp(launch, reference)
