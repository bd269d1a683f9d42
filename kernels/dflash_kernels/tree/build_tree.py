"""Builds the tree of the most probable paths, best first.

Row 0 of a tree is its root, and node i is row i + 1. Nodes come in descending path probability,
so parents precede children and every prefix is the best tree of its size. Ties go to the earlier
parent, then to the earlier candidate.
"""

import heapq

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

MAX_CANDIDATES = 62  # With the copied token, one bit each of an int64.


def reference(
    tokens: torch.Tensor,  # out [requests, nodes]: -1 past the last node
    parents: torch.Tensor,  # out [max_num_reqs, nodes]: the parent's row
    probs: torch.Tensor,  # out [max_num_reqs, nodes]: the path's probability
    is_ngram: torch.Tensor,  # out [max_num_reqs, nodes]: whether lookup offered the node
    draft_idx_mapping: torch.Tensor,  # [requests]: the req_idx, or -1
    branching: torch.Tensor,  # [max_num_reqs]: false builds a chain
    ids: torch.Tensor,  # [requests, depth, candidates]; the depth may be 0
    cond_probs: torch.Tensor,  # [requests, depth, predecessor, candidates]: probabilities
    ngram_token_ids: torch.Tensor,  # [requests, nodes]: one more path, from lookup
    ngram_probs: torch.Tensor,  # [requests, nodes]: of each token given those before; 0 ends it
    p_min: float,  # No edge is less probable than this.
    n_min: int,  # A tree that is not this deep is dropped.
    ids_are_ngrams: bool,  # The candidates are lookup's too.
) -> None:
    tokens.fill_(-1)
    count, one = ids.shape[2], np.float32(1)

    def children(request: int, depth: int, column: int, copying: bool) -> list[tuple]:
        """(column, token, probability, whether it follows the copy) for each child."""
        found = {}
        if depth < ids.shape[1]:
            weights = cond_probs[request, depth, column % count].cpu().numpy()
            found = dict(enumerate(zip(ids[request, depth].tolist(), weights, strict=True)))
        share = np.float32(ngram_probs[request, depth].item() if copying else 0)
        if not share > 0:
            return [(c, token, weight, False) for c, (token, weight) in found.items()]
        ngram_id = int(ngram_token_ids[request, depth])
        own = next((c for c, (token, _) in found.items() if token == ngram_id), count)
        rest = max(one - found.pop(own, (0, np.float32(0)))[1], np.float32(1e-3))
        others = [(c, t, min(w / rest, one) * (one - share), False) for c, (t, w) in found.items()]
        return [*others, (own, ngram_id, share, True)]

    for request, req_idx in enumerate(draft_idx_mapping.tolist()):
        if req_idx < 0:
            continue
        parents[req_idx], probs[req_idx] = 0, 0
        is_ngram[req_idx] = False
        frontier: list[tuple] = []
        prob, depth, column, copying, deepest = one, 0, 0, True, 0
        for row in range(tokens.shape[1]):
            if not branching[req_idx]:
                frontier.clear()
            for c, token, weight, follows in children(request, depth, column, copying):
                if weight >= p_min and prob * weight > 0:
                    heapq.heappush(frontier, (-prob * weight, row, c, token, depth + 1, follows))
            if not frontier:
                break
            negated, parent, column, token, depth, copying = heapq.heappop(frontier)
            prob, deepest = -negated, max(deepest, depth)
            tokens[request, row] = token
            parents[req_idx, row] = parent
            probs[req_idx, row] = float(prob)
            is_ngram[req_idx, row] = copying or ids_are_ngrams
        if deepest < n_min:
            tokens[request], parents[req_idx], probs[req_idx] = -1, 0, 0
            is_ngram[req_idx] = False


@triton.jit
def _best_child(
    ids,
    cond_probs,
    depth_stride,
    column_stride,
    ngram_token_ids,
    ngram_probs,
    p_min,
    prob,
    place,
    taken,
    DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A node's best child outside `taken`. A place is depth << 8 | column << 1 | copying."""
    depth, lane = place >> 8, tl.arange(0, BLOCK)
    drafted = (lane < COUNT) & (depth < DEPTH)
    row = cond_probs + depth * depth_stride + (place >> 1 & 127) % COUNT * column_stride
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

    # Each row offers its best child not yet taken.
    row_probs, places = tl.where(rows == 0, 1.0, 0.0), tl.where(rows == 0, 1, 0)
    row_parents, taken = tl.zeros([BLOCK_ROWS], tl.int32), tl.zeros([BLOCK_ROWS], tl.int64)
    offers, offered = tl.zeros([BLOCK_ROWS], tl.float32), tl.zeros([BLOCK_ROWS], tl.int32)
    prob, place = tl.full([], 1, tl.float32), tl.full([], 1, tl.int32)
    for row in range(NODES):
        if prob > 0:
            offer, child = _best_child(
                ids=ids,
                cond_probs=cond_probs,
                depth_stride=depth_stride,
                column_stride=column_stride,
                ngram_token_ids=ngram_token_ids,
                ngram_probs=ngram_probs,
                p_min=p_min,
                prob=prob,
                place=place,
                taken=tl.zeros([], tl.int64),
                DEPTH=DEPTH,
                COUNT=COUNT,
                NODES=NODES,
                BLOCK=BLOCK,
            )
            offers = tl.where(rows == row, offer, tl.where(branches, offers, 0.0))
            offered = tl.where(rows == row, child, offered)
            prob, parent = tl.max(offers, 0, return_indices=True)
            is_parent, is_new = rows == parent, rows == tl.where(prob > 0, row + 1, -1)
            place = tl.sum(tl.where(is_parent, offered, 0), 0).to(tl.int32)
            row_probs, places = tl.where(is_new, prob, row_probs), tl.where(is_new, place, places)
            row_parents = tl.where(is_new, parent, row_parents).to(tl.int32)
            taken |= is_parent.to(tl.int64) << (place >> 1 & 127).to(tl.int64)
            offer, child = _best_child(
                ids=ids,
                cond_probs=cond_probs,
                depth_stride=depth_stride,
                column_stride=column_stride,
                ngram_token_ids=ngram_token_ids,
                ngram_probs=ngram_probs,
                p_min=p_min,
                prob=tl.sum(tl.where(is_parent, row_probs, 0.0), 0),
                place=tl.sum(tl.where(is_parent, places, 0), 0),
                taken=tl.sum(tl.where(is_parent, taken, 0), 0),
                DEPTH=DEPTH,
                COUNT=COUNT,
                NODES=NODES,
                BLOCK=BLOCK,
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
    parents: torch.Tensor,
    probs: torch.Tensor,
    is_ngram: torch.Tensor,
    draft_idx_mapping: torch.Tensor,
    branching: torch.Tensor,
    ids: torch.Tensor,
    cond_probs: torch.Tensor,
    ngram_token_ids: torch.Tensor,
    ngram_probs: torch.Tensor,
    p_min: float,
    n_min: int,
    ids_are_ngrams: bool,
) -> None:
    (requests, nodes), (_, depth, count) = tokens.shape, ids.shape
    _kernel[(requests,)](
        tokens=tokens,
        parents=parents,
        probs=probs,
        is_ngram=is_ngram,
        draft_idx_mapping=draft_idx_mapping,
        branching=branching,
        ids=ids,
        cond_probs=cond_probs,
        request_stride=cond_probs.stride(0),
        depth_stride=cond_probs.stride(1),
        column_stride=cond_probs.stride(2),
        ngram_token_ids=ngram_token_ids,
        ngram_probs=ngram_probs,
        p_min=float(p_min),
        n_min=n_min,
        IDS_ARE_NGRAMS=ids_are_ngrams,
        DEPTH=depth,
        COUNT=count,
        NODES=nodes,
        BLOCK=triton.next_power_of_2(count + 1),
        BLOCK_ROWS=triton.next_power_of_2(nodes + 1),
        num_warps=1,
    )


build_tree = Op(launch, reference)
