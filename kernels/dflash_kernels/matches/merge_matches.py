"""Merges the matches from every source into branches, and gives each token a prior.

The longest matches that add a token become the branches. A token's prior grows with the length
of its match, and is shared with the other tokens that could follow the same ones: every match
votes, with the square of its length.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.matches.branches import (
    HISTORY,
    MATCH_FLOORS,
    OWN_TEXT,
    PREDICTION,
    UNIT,
    Branches,
)
from dflash_kernels.op import HostOp

_DOUBT = 3  # Alone, a match of this length goes on half the time.
_PAIRS_PER_PASS = 4096
_FLOORS, _NUM_FLOORS = tl.constexpr(MATCH_FLOORS), tl.constexpr(len(MATCH_FLOORS))
_SOURCES = tl.constexpr((PREDICTION, OWN_TEXT, HISTORY))


def _count_shared(tokens: np.ndarray, others: np.ndarray) -> int:
    count = 0
    while count < len(tokens) and tokens[count] >= 0 and tokens[count] == others[count]:
        count += 1
    return count


def _rate(size: int, step: int, sizes: np.ndarray, shared: np.ndarray) -> tuple[int, int]:
    """The prior and the length's bin, for the token at `step` of a match of `size`."""
    votes, voters, length_bin = 0, 0, 0
    for other in range(len(sizes)):
        votes += sizes[other] ** 2 * (shared[other] > step)
        voters += sizes[other] ** 2 * (shared[other] >= step)
    while length_bin + 1 < len(MATCH_FLOORS) and MATCH_FLOORS[length_bin + 1] <= size + step:
        length_bin += 1
    floor = MATCH_FLOORS[length_bin]
    return max(UNIT * floor * votes // ((floor + _DOUBT) * voters), 1), length_bin


def reference(
    branches: Branches,  # out
    ngram_token_ids: np.ndarray,  # [matches, requests, nodes]: -1 past a match's end
    match_lens: np.ndarray,  # [matches, requests]: ties go to the earlier
    num_own: int,  # The prediction's match is first, then these, and then the history's.
) -> None:
    branches.token_ids[:] = -1
    branches.priors[:] = 0
    branches.length_bins[:] = 0
    branches.forks[:] = 0
    shared = np.zeros(len(match_lens), np.int64)
    for request, kept in enumerate(branches.token_ids):
        sizes, left, count = match_lens[:, request], match_lens[:, request].copy(), 0
        while count < len(kept) and left.max() > 0:
            match = left.argmax()
            left[match], tokens = 0, ngram_token_ids[match, request]
            parent, depth = 0, 0
            for earlier in range(count):
                length = _count_shared(tokens, kept[earlier])
                if length > depth:
                    parent, depth = earlier, length
            if depth == len(tokens) or tokens[depth] < 0:
                continue
            for other in range(len(sizes)):
                shared[other] = _count_shared(tokens, ngram_token_ids[other, request])
            for step in range(shared[match]):
                kept[count, step] = tokens[step]
                if step >= depth:
                    prior, length_bin = _rate(sizes[match], step, sizes, shared)
                    branches.priors[request, count, step] = prior
                    branches.length_bins[request, count, step] = length_bin
            fork = branches.forks[request, count]
            fork[0], fork[1] = parent, depth
            fork[2] = PREDICTION if match == 0 else OWN_TEXT if match <= num_own else HISTORY
            count += 1


@triton.jit
def _kernel(
    token_ids,
    priors,
    length_bins,
    forks,
    ngram_token_ids,
    match_lens,
    NUM_OWN: tl.constexpr,
    MATCHES: tl.constexpr,
    NODES: tl.constexpr,
    UNIT: tl.constexpr,
    DOUBT: tl.constexpr,
    BLOCK_MATCHES: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, requests, branch = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    match = tl.arange(0, BLOCK_MATCHES)
    sizes = tl.load(match_lens + match * requests + request, match < MATCHES, 0).to(tl.int32)
    starts = ngram_token_ids + (match * requests + request) * NODES
    shared = tl.full([BLOCK_MATCHES, BLOCK_MATCHES], NODES, tl.int32)
    first = tl.zeros([], tl.int32)
    while (first < NODES) & (tl.max(shared) == NODES):
        steps = first + tl.arange(0, BLOCK_STEPS)[None, :]
        ids = tl.load(starts[:, None] + steps, (sizes[:, None] > 0) & (steps < NODES), -1)
        ids = ids.to(tl.int32)
        differs = (ids[:, None, :] != ids[None, :, :]) | (ids[:, None, :] < 0)
        shared = tl.minimum(shared, tl.min(tl.where(differs, steps[None, :, :], NODES), 2))
        first += BLOCK_STEPS

    merit = sizes * BLOCK_MATCHES - match
    is_better = merit[None, :] > merit[:, None]
    depths = tl.max(tl.where(is_better, shared, 0), 1)
    adds = depths < tl.max(shared, 1)
    ranks = tl.sum((is_better & adds[None, :]).to(tl.int32), 1)
    is_own = adds & (ranks == branch)
    own = tl.sum(tl.where(is_own, match, 0), 0)
    size, depth = tl.sum(tl.where(is_own, sizes, 0), 0), tl.sum(tl.where(is_own, depths, 0), 0)
    with_own = tl.sum(tl.where(is_own[:, None], shared, 0), 0)
    length = tl.max(with_own, 0)

    place = request * tl.num_programs(1) + branch
    parent = tl.min(tl.where(adds & (with_own >= depth), ranks, branch), 0)
    source = tl.where(own == 0, _SOURCES[0], tl.where(own <= NUM_OWN, _SOURCES[1], _SOURCES[2]))
    tl.store(forks + 3 * place, parent * (size > 0))
    tl.store(forks + 3 * place + 1, depth)
    tl.store(forks + 3 * place + 2, source * (size > 0))
    weights = (sizes * sizes)[None, :]
    for start in range(0, NODES, BLOCK):
        step = start + tl.arange(0, BLOCK)
        tokens = tl.load(
            ngram_token_ids + (own * requests + request) * NODES + step, step < length, -1
        )
        votes = tl.sum(tl.where(with_own[None, :] > step[:, None], weights, 0), 1).to(tl.int64)
        voters = tl.sum(tl.where(with_own[None, :] >= step[:, None], weights, 0), 1)
        length_bin, floor = tl.zeros([BLOCK], tl.int32), tl.full([BLOCK], 1, tl.int32)
        for index in tl.static_range(1, _NUM_FLOORS):
            length_bin += (size + step >= _FLOORS[index]).to(tl.int32)
            floor = tl.where(size + step >= _FLOORS[index], _FLOORS[index], floor)
        prior = tl.maximum(votes * floor * UNIT // tl.maximum((floor + DOUBT) * voters, 1), 1)
        is_rated, out = (step >= depth) & (step < length), place * NODES + step
        tl.store(token_ids + out, tokens, step < NODES)
        tl.store(priors + out, tl.where(is_rated, prior, 0), step < NODES)
        tl.store(length_bins + out, tl.where(is_rated, length_bin, 0), step < NODES)


def launch(
    branches: Branches, ngram_token_ids: torch.Tensor, match_lens: torch.Tensor, num_own: int
) -> None:
    requests, num_branches, nodes = branches.token_ids.shape
    block_matches = triton.next_power_of_2(len(match_lens))
    _kernel[requests, num_branches](
        *branches,
        ngram_token_ids,
        match_lens,
        NUM_OWN=num_own,
        MATCHES=len(match_lens),
        NODES=nodes,
        UNIT=UNIT,
        DOUBT=_DOUBT,
        BLOCK_MATCHES=block_matches,
        BLOCK_STEPS=min(_PAIRS_PER_PASS // block_matches**2, 32),
        BLOCK=32,
    )


merge_matches = HostOp(launch, reference)
