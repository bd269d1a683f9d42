"""Builds the tree of the most probable paths, best first.

Row 0 of a tree is its root, and node i is row i + 1. Nodes come in descending path probability,
so parents precede children and every prefix is the best tree of its size. Ties go to the earlier
parent, then to the earlier candidate.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import HostOp

MAX_CANDIDATES = 62  # With lookup's token, one bit each of an int64.


def _add_ngram(weights: np.ndarray, ngram_column: int, ngram_prob: np.float32) -> None:
    """Lookup's token gets its own probability, and the other candidates share what is left."""
    one = np.float32(1)
    others = max(one - weights[ngram_column], np.float32(1e-3))
    for column, weight in enumerate(weights):
        weights[column] = min(weight / others, one) * (one - ngram_prob)
    weights[ngram_column] = ngram_prob


def reference(
    tokens: np.ndarray,  # out [requests, nodes]: -1 past the last node
    parents: np.ndarray,  # out [max_num_reqs, nodes]: the parent's row
    probs: np.ndarray,  # out [max_num_reqs, nodes]: the path's probability
    is_ngram: np.ndarray,  # out [max_num_reqs, nodes]: whether lookup offered the node
    draft_idx_mapping: np.ndarray,  # [requests]: the req_idx, or -1
    branching: np.ndarray,  # [max_num_reqs]: false builds a chain
    ids: np.ndarray,  # [requests, depth, candidates]; the depth may be 0
    cond_probs: np.ndarray,  # [requests, depth, predecessor, candidates]: probabilities
    ngram_token_ids: np.ndarray,  # [requests, nodes]: one more path, from lookup
    ngram_probs: np.ndarray,  # [requests, nodes]: of each token given those before; 0 ends it
    p_min: float,  # No node is less probable than this, given its parent.
    n_min: int,  # A tree that is not this deep is dropped.
    ids_are_ngrams: bool,  # The candidates are lookup's too.
    is_chain: bool,  # Candidates follow only the first one of the depth before.
) -> None:
    nodes, count = tokens.shape[1], ids.shape[2]
    tokens[:] = -1
    for request, req_idx in enumerate(draft_idx_mapping):
        if req_idx < 0:
            continue
        # By row: the path probabilities of its children that are not in the tree, and their best.
        children = np.zeros((nodes, count + 1), np.float32)
        best = np.zeros(nodes, np.float32)
        depths = np.zeros(nodes + 1, np.int64)
        ngram_columns = np.full(nodes, -1)
        prob, column, on_ngram, size = np.float32(1), 0, True, 0
        for row in range(nodes):
            depth, weights = depths[row], children[row]
            ngram_column = count
            is_leaf = depth >= ids.shape[1] or (is_chain and column > 0)
            for candidate in range(0 if is_leaf else count):
                weights[candidate] = cond_probs[request, depth, column % count, candidate]
                if on_ngram and ids[request, depth, candidate] == ngram_token_ids[request, depth]:
                    ngram_column = min(ngram_column, candidate)
            if on_ngram and ngram_probs[request, depth] > 0:
                _add_ngram(weights, ngram_column, ngram_probs[request, depth])
                ngram_columns[row] = ngram_column
            for candidate, weight in enumerate(weights):
                # A leaf would end a request's only path.
                goes_on = not is_chain or candidate == 0 or candidate == ngram_columns[row]
                is_open = weight >= np.float32(p_min) and (goes_on or branching[req_idx])
                weights[candidate] = prob * weight if is_open else 0
            best[row] = weights.max()

            parent = int(best.argmax()) if branching[req_idx] else row
            prob, column = best[parent], int(children[parent].argmax())
            if not prob > 0:
                break
            children[parent, column] = 0
            best[parent] = children[parent].max()
            on_ngram, step = column == ngram_columns[parent], depths[parent]
            token = ngram_token_ids[request, step] if on_ngram else ids[request, step, column]
            tokens[request, row] = token
            parents[req_idx, row] = parent
            probs[req_idx, row] = prob
            is_ngram[req_idx, row] = on_ngram or ids_are_ngrams
            depths[row + 1] = step + 1
            size += 1
        unused = size if depths.max() >= n_min else 0
        tokens[request, unused:] = -1
        parents[req_idx, unused:] = 0
        probs[req_idx, unused:] = 0
        is_ngram[req_idx, unused:] = False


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
    """A node's best child outside `taken`. A place is depth << 8 | column << 1 | on_ngram."""
    ids, cond_probs, strides, lasts, ngram_token_ids, ngram_probs, p_min = given
    last_parent, last_child = lasts  # Among the candidates.
    depth, before, lane = place >> 8, place >> 1 & 127, tl.arange(0, BLOCK)
    drafted = (lane < COUNT) & (depth < DEPTH) & (before <= last_parent)
    row = cond_probs + depth * strides[0] + before % COUNT * strides[1]
    weights = tl.load(row + lane, drafted, 0.0)
    share = tl.load(ngram_probs + depth, (place % 2 == 1) & (depth < NODES), 0.0)
    own = tl.full([], -1, tl.int32)
    if share > 0:
        same = tl.load(ids + depth * COUNT + lane, drafted, -2) == tl.load(ngram_token_ids + depth)
        own = tl.min(tl.where(same, lane, COUNT), 0)
        rest = tl.maximum(1 - tl.sum(tl.where(lane == own, weights, 0.0), 0), 1e-3)
        others = tl.minimum(tl.div_rn(weights, tl.zeros_like(weights) + rest), 1.0) * (1 - share)
        weights = tl.where(lane == own, share, others)
    is_open = (weights >= p_min) & (taken >> lane.to(tl.int64) & 1 == 0)
    is_open &= (lane <= last_child) | (lane == own)
    best, column = tl.max(tl.where(is_open, prob * weights, 0.0), 0, return_indices=True)
    return best, ((depth + 1) << 8 | column << 1 | (column == own).to(tl.int32)).to(tl.int32)


@triton.jit
def _kernel(
    tokens,
    parents,
    probs,
    is_ngram,
    draft_idx_mapping,
    branching,
    ids,
    cond_probs,
    request_stride,
    depth_stride,
    column_stride,
    ngram_token_ids,
    ngram_probs,
    p_min,
    n_min,
    IDS_ARE_NGRAMS: tl.constexpr,
    IS_CHAIN: tl.constexpr,
    DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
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
    ngram_token_ids += request * NODES
    ngram_probs += request * NODES
    branches = tl.load(branching + req_idx) != 0
    lasts = (0, tl.where(branches, COUNT, 0)) if IS_CHAIN else (COUNT, COUNT)
    strides = (depth_stride, column_stride)
    given = (ids, cond_probs, strides, lasts, ngram_token_ids, ngram_probs, p_min)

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
            taken |= is_parent.to(tl.int64) << (place >> 1 & 127).to(tl.int64)
            its_prob = tl.sum(tl.where(is_parent, row_probs, 0.0), 0)
            its_place = tl.sum(tl.where(is_parent, places, 0), 0)
            its_taken = tl.sum(tl.where(is_parent, taken, 0), 0)
            offer, child = _best_child(
                given, its_prob, its_place, its_taken, DEPTH, COUNT, NODES, BLOCK
            )
            offers = tl.where(is_parent, offer, offers)
            offered = tl.where(is_parent, child, offered)

    kept = is_node & (row_probs > 0) & (tl.max(places, 0) >> 8 >= n_min)
    step, on_ngram = (places >> 8) - 1, places % 2 == 1
    drafted = tl.load(ids + step * COUNT + (places >> 1 & 127), kept & ~on_ngram, -1)
    token = tl.where(on_ngram, tl.load(ngram_token_ids + step, kept & on_ngram, -1), drafted)
    tl.store(tokens + request * NODES + rows - 1, token, is_node)
    tl.store(parents + req_idx * NODES + rows - 1, tl.where(kept, row_parents, 0), is_node)
    tl.store(probs + req_idx * NODES + rows - 1, tl.where(kept, row_probs, 0.0), is_node)
    from_lookup = kept if IDS_ARE_NGRAMS else kept & on_ngram
    tl.store(is_ngram + req_idx * NODES + rows - 1, from_lookup, is_node)


def launch(
    tokens: torch.Tensor,
    ids: torch.Tensor,
    cond_probs: torch.Tensor,
    p_min: float,
    ids_are_ngrams: bool,
    is_chain: bool,
    **others: Any,
) -> None:
    (requests, nodes), (_, depth, count) = tokens.shape, ids.shape
    _kernel[(requests,)](
        tokens=tokens,
        **others,
        ids=ids,
        cond_probs=cond_probs,
        request_stride=cond_probs.stride(0),
        depth_stride=cond_probs.stride(1),
        column_stride=cond_probs.stride(2),
        p_min=float(p_min),
        IDS_ARE_NGRAMS=ids_are_ngrams,
        IS_CHAIN=is_chain,
        DEPTH=depth,
        COUNT=count,
        NODES=nodes,
        BLOCK=triton.next_power_of_2(count + 1),
        BLOCK_ROWS=triton.next_power_of_2(nodes + 1),
        num_warps=1,
    )


build_tree = HostOp(launch, reference)
