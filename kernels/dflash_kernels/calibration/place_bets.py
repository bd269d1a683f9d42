"""Turns the draft's confidence and a lookup's match into chances, and bets on each candidate."""

import torch
import triton
import triton.language as tl

from dflash_kernels.calibration import state as books
from dflash_kernels.calibration.state import Ledger, load_ratio
from dflash_kernels.op import Op

_UNIT, _PRIOR = tl.constexpr(books.UNIT), tl.constexpr(books.PRIOR)
_CLASSES, _COPY_CLASSES = tl.constexpr(books.CLASSES), tl.constexpr(books.COPY_CLASSES)
_DRAFT_BINS, _ALONE = tl.constexpr(books.DRAFT_BINS), tl.constexpr(books.ALONE)
_CEILING, _WAYS = tl.constexpr(books.CEILING), tl.constexpr(books.WAYS)
_EDGES_PER_PROGRAM = 2048


def reference(
    edge_chances: torch.Tensor,  # out, as `edges`
    copy_chances: torch.Tensor,  # out, as `copies`
    ledger: Ledger,
    drafting: torch.Tensor,  # [requests]: the req_idx; with -1, nothing is written
    ids: torch.Tensor,  # [requests, depth, candidates]; the depth is 0 without a draft pass
    edges: torch.Tensor,  # [requests, depth, 1 or predecessors, candidates], contiguous
    copies: torch.Tensor,  # [requests, nodes]
    matches: torch.Tensor,  # [requests]
    lengths: torch.Tensor,  # [max_num_reqs]
    temperatures: torch.Tensor,  # [max_num_reqs]
) -> None:
    ratios = ledger.ratios()

    def bet(
        bets: torch.Tensor, tokens: torch.Tensor, classes: torch.Tensor, priors: torch.Tensor
    ) -> None:
        stakes = (priors * books.UNIT).long()
        bets[:, : tokens.numel()] = torch.stack([tokens, classes, stakes]).flatten(1)

    for request, req_idx in enumerate(drafting.tolist()):
        if req_idx < 0:
            continue
        bets = ledger.bets[req_idx].zero_()
        ledger.placed_at[req_idx] = lengths[req_idx]
        offset = books.CLASSES if temperatures[req_idx] > 0 else 0
        copied, match = copies[request], int(matches[request])
        copy_priors = ledger.copy_priors if match else torch.zeros_like(ledger.copy_priors)
        by_match = ledger.match_classes[match : match + ledger.nodes]

        classes = by_match + books.ALONE
        bet(bets, copied, classes + offset, copy_priors[classes])
        alone = (copy_priors[classes] * ratios[classes + offset]).clamp(max=books.CEILING)
        ledger.copy_chances[req_idx] = copy_chances[request] = alone
        if ids.shape[1] == 0:
            continue

        priors, shared = edges[request].nan_to_num().clamp(0, 1), ledger.shared
        agrees = ids[request, :shared] == copied[:shared, None]
        support = torch.where(agrees, priors[:shared].mean(1), 0).sum(1)
        classes = by_match[:shared] + torch.bucketize(support, ledger.support_floors)
        bet(bets[:, ledger.nodes :], copied[:shared], classes + offset, copy_priors[classes])
        supported = copy_priors[classes] * ratios[classes + offset]
        copy_chances[request, :shared] = supported.clamp(max=books.CEILING)

        classes = (priors.sqrt() * (books.DRAFT_BINS - 0.01)).long() + books.COPY_CLASSES + offset
        if not ledger.is_lattice:
            classes[1:] += books.DRAFT_BINS
        learnt = ledger.learnt
        drafted = bets[:, ledger.first_drafted :]
        bet(drafted, ids[request, :learnt], classes[:learnt, 0], priors[:learnt, 0])
        # A request on which the draft does worse than usual gets less from it.
        hits, expected = ledger.own_tallies[req_idx] + books.PRIOR
        trust = (hits / expected).clamp(max=1)
        edge_chances[request] = (priors * ratios[classes] * trust).clamp(max=books.CEILING)


@triton.jit
def _bet(place, tokens, classes, priors, exists, SIZE: tl.constexpr):
    tl.store(place, tokens, exists)
    tl.store(place + SIZE, classes, exists)
    tl.store(place + 2 * SIZE, (priors * _UNIT).to(tl.int64), exists)


@triton.jit
def _kernel(
    edge_chances,
    copy_chances,
    alone_chances,
    bets,
    placed_at,
    tallies,
    own_tallies,
    match_classes,
    support_floors,
    copy_priors,
    drafting,
    ids,
    edges,
    copies,
    matches,
    lengths,
    temperatures,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    COUNT: tl.constexpr,
    NODES: tl.constexpr,
    SHARED: tl.constexpr,
    LEARNT: tl.constexpr,
    SIZE: tl.constexpr,
    IS_LATTICE: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    request = tl.program_id(0)
    req_idx = tl.load(drafting + request)
    if req_idx < 0:
        return
    bets += req_idx * 3 * SIZE
    tl.store(placed_at + req_idx, tl.load(lengths + req_idx))
    offset = tl.where(tl.load(temperatures + req_idx) > 0, _CLASSES, 0)
    step = tl.program_id(1) * BLOCK_STEPS + tl.arange(0, BLOCK_STEPS)
    is_node, match = step < NODES, tl.load(matches + request)
    copied = tl.load(copies + request * NODES + step, is_node, -1)
    by_match = tl.load(match_classes + match + step, is_node, 0)

    priors = tl.load(copy_priors + by_match + _ALONE, is_node & (match > 0), 0.0)
    classes = by_match + _ALONE + offset
    _bet(bets + step, copied, classes, priors, is_node, SIZE)
    chances = tl.minimum(priors * load_ratio(tallies, classes, is_node, _PRIOR), _CEILING)
    tl.store(alone_chances + req_idx * NODES + step, chances, is_node)

    rival = SIZE - 1 - tl.arange(0, _WAYS)
    _bet(bets + rival, 0, 0, tl.zeros([_WAYS], tl.float32), rival > SIZE - _WAYS, SIZE)

    depth = step[:, None, None]
    column = tl.arange(0, BLOCK_COLUMNS)[None, :, None]
    choice = tl.arange(0, BLOCK_COUNT)[None, None, :]
    drafted = bets + NODES + SHARED + depth * COUNT + choice + 0 * column
    is_bet = (depth < LEARNT) & (column == 0) & (choice < COUNT)
    if DEPTH == 0:
        _bet(bets + NODES + step, 0, 0, tl.zeros_like(priors), step < SHARED, SIZE)
        _bet(drafted, 0, 0, tl.zeros(drafted.shape, tl.float32), is_bet, SIZE)
    else:
        row = request * DEPTH + depth
        is_edge = (depth < DEPTH) & (column < COLUMNS) & (choice < COUNT)
        edge = (row * COLUMNS + column) * COUNT + choice
        tokens = tl.load(ids + row * COUNT + choice + 0 * column, is_edge, -2)
        weights = tl.load(edges + edge, is_edge, 0.0)
        weights = tl.where(weights > 0, tl.minimum(weights, 1.0), 0.0)  # NaN too becomes 0.

        agreeing = tl.where(tokens == copied[:, None, None], weights, 0.0)
        support = tl.sum(tl.sum(agreeing, 2), 1) / COLUMNS
        classes = by_match
        for floor in tl.static_range(_ALONE - 1):
            classes += (support > tl.load(support_floors + floor)).to(tl.int64)
        is_shared = step < SHARED
        priors = tl.load(copy_priors + classes, is_shared & (match > 0), 0.0)
        _bet(bets + NODES + step, copied, classes + offset, priors, is_shared, SIZE)
        supported = priors * load_ratio(tallies, classes + offset, is_shared, _PRIOR)
        chances = tl.where(is_shared, tl.minimum(supported, _CEILING), chances)

        bins = (tl.sqrt_rn(weights) * (_DRAFT_BINS - 0.01)).to(tl.int64) + _COPY_CLASSES + offset
        if not IS_LATTICE:
            bins += tl.where(depth > 0, _DRAFT_BINS, 0)
        _bet(drafted, tokens, bins, weights, is_bet, SIZE)
        own = own_tallies + 2 * req_idx
        trust = tl.minimum((tl.load(own) + _PRIOR) / (tl.load(own + 1) + _PRIOR), 1.0)
        weights *= load_ratio(tallies, bins, is_edge, _PRIOR) * trust
        tl.store(edge_chances + edge, tl.minimum(weights, _CEILING), is_edge)
    tl.store(copy_chances + request * NODES + step, chances, is_node)


def launch(
    edge_chances: torch.Tensor,
    copy_chances: torch.Tensor,
    ledger: Ledger,
    drafting: torch.Tensor,
    ids: torch.Tensor,
    edges: torch.Tensor,
    copies: torch.Tensor,
    matches: torch.Tensor,
    lengths: torch.Tensor,
    temperatures: torch.Tensor,
) -> None:
    requests, depth, columns, _ = edges.shape
    steps = max(ledger.nodes, ledger.learnt, depth)
    block_columns = triton.next_power_of_2(columns)
    block_count = triton.next_power_of_2(ledger.candidates)
    block_steps = max(_EDGES_PER_PROGRAM // (block_columns * block_count), 1)
    block_steps = min(block_steps, triton.next_power_of_2(steps))
    _kernel[requests, triton.cdiv(steps, block_steps)](
        edge_chances=edge_chances,
        copy_chances=copy_chances,
        alone_chances=ledger.copy_chances,
        bets=ledger.bets,
        placed_at=ledger.placed_at,
        tallies=ledger.tallies,
        own_tallies=ledger.own_tallies,
        match_classes=ledger.match_classes,
        support_floors=ledger.support_floors,
        copy_priors=ledger.copy_priors,
        drafting=drafting,
        ids=ids,
        edges=edges,
        copies=copies,
        matches=matches,
        lengths=lengths,
        temperatures=temperatures,
        DEPTH=depth,
        COLUMNS=columns,
        COUNT=ledger.candidates,
        NODES=ledger.nodes,
        SHARED=ledger.shared,
        LEARNT=ledger.learnt,
        SIZE=ledger.size,
        IS_LATTICE=ledger.is_lattice,
        BLOCK_STEPS=block_steps,
        BLOCK_COLUMNS=block_columns,
        BLOCK_COUNT=block_count,
    )


place_bets = Op(launch, reference)
