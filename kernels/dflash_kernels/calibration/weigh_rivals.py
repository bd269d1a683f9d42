"""Makes lookup's other ways of continuing into candidates for a tree, and bets on each.

They become a lattice in which each candidate follows only its own way. Column 0 stands for the
first way, which a tree takes as its copy, so it is empty.
"""

import torch
import triton
import triton.language as tl

from dflash_kernels.calibration import state as books
from dflash_kernels.calibration.state import Ledger, load_ratio
from dflash_kernels.op import Op

_UNIT, _PRIOR = tl.constexpr(books.UNIT), tl.constexpr(books.PRIOR)
_CLASSES, _ALONE = tl.constexpr(books.CLASSES), tl.constexpr(books.ALONE)
_CEILING, _WAYS = tl.constexpr(books.CEILING), tl.constexpr(books.WAYS)
_FIRST_RIVAL_CLASS = tl.constexpr(books.FIRST_RIVAL_CLASS)
_RIVAL_PRIOR = tl.constexpr(books.RIVAL_PRIOR)


def reference(
    ids: torch.Tensor,  # out [requests, nodes, ways]
    edges: torch.Tensor,  # out [requests, nodes, ways, ways]; each given that the first way fails
    ledger: Ledger,  # `place_bets` has just rated the first way.
    drafting: torch.Tensor,  # [requests]: the req_idx; with -1, nothing is written
    copies: torch.Tensor,  # [ways, requests, nodes]
    matches: torch.Tensor,  # [ways, requests]
    temperatures: torch.Tensor,  # [max_num_reqs]
) -> None:
    ratios = ledger.ratios()
    for request, req_idx in enumerate(drafting.tolist()):
        if req_idx < 0:
            continue
        ids[request] = copies[:, request].T
        ids[request, :, 0] = -1
        edges[request] = 0
        offset = books.CLASSES if temperatures[req_idx] > 0 else 0
        first_fails = 1 - ledger.copy_chances[req_idx, 0]
        for way in range(1, books.WAYS):
            match = int(matches[way, request])
            if not match:
                continue
            is_tied = match == matches[0, request]
            kind = books.rival_class(way, match, bool(is_tied)) + offset
            bet = [int(copies[way, request, 0]), kind, int(books.RIVAL_PRIOR * books.UNIT)]
            ledger.bets[req_idx, :, ledger.first_rival + way - 1] = torch.tensor(bet)
            first = books.RIVAL_PRIOR * ratios[kind] / first_fails
            edges[request, 0, 0, way] = first.clamp(max=books.CEILING)
            classes = ledger.match_classes[match + 1 : match + ledger.nodes] + books.ALONE
            later = ledger.copy_priors[classes] * ratios[classes + offset]
            edges[request, 1:, way, way] = later.clamp(max=books.CEILING)


@triton.jit
def _kernel(
    ids,
    edges,
    bets,
    tallies,
    first_chances,
    match_classes,
    copy_priors,
    drafting,
    copies,
    matches,
    temperatures,
    NODES: tl.constexpr,
    FIRST_RIVAL: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
):
    request, requests = tl.program_id(0), tl.num_programs(0)
    req_idx = tl.load(drafting + request)
    if req_idx < 0:
        return
    offset = tl.where(tl.load(temperatures + req_idx) > 0, _CLASSES, 0)
    way = tl.arange(0, _WAYS)
    match = tl.load(matches + way * requests + request)
    is_rival = (way > 0) & (match > 0)
    is_tied = (match == tl.load(matches + request)).to(tl.int64)
    kind = _FIRST_RIVAL_CLASS + ((way - 1) * 3 + tl.minimum(match, 3) - 1) * 2 + is_tied + offset
    copies += (way * requests + request) * NODES
    bet = bets + req_idx * 3 * SIZE + FIRST_RIVAL + way - 1
    tl.store(bet, tl.load(copies), is_rival)
    tl.store(bet + SIZE, kind, is_rival)
    tl.store(bet + 2 * SIZE, tl.full([_WAYS], _RIVAL_PRIOR * _UNIT, tl.float32), is_rival)
    first = _RIVAL_PRIOR * load_ratio(tallies, kind, is_rival, _PRIOR)
    first /= 1 - tl.load(first_chances + req_idx * NODES)

    step = tl.arange(0, BLOCK_NODES)[:, None]
    is_offered = (step < NODES) & is_rival[None, :]
    place = (request * NODES + step) * _WAYS
    tl.store(ids + place + way[None, :], tl.load(copies + step, is_offered, -1), step < NODES)
    classes = tl.load(match_classes + match[None, :] + step, is_offered, 0) + _ALONE
    later = tl.load(copy_priors + classes, is_offered, 0.0)
    later *= load_ratio(tallies, classes + offset, is_offered, _PRIOR)
    chances = tl.minimum(tl.where(step == 0, first[None, :], later), _CEILING)
    before = tl.where(step == 0, 0, way[None, :])
    for column in tl.static_range(_WAYS):
        weights = tl.where(is_offered & (before == column), chances, 0.0)
        tl.store(edges + (place + column) * _WAYS + way[None, :], weights, step < NODES)


def launch(
    ids: torch.Tensor,
    edges: torch.Tensor,
    ledger: Ledger,
    drafting: torch.Tensor,
    copies: torch.Tensor,
    matches: torch.Tensor,
    temperatures: torch.Tensor,
) -> None:
    _kernel[(len(drafting),)](
        ids=ids,
        edges=edges,
        bets=ledger.bets,
        tallies=ledger.tallies,
        first_chances=ledger.copy_chances,
        match_classes=ledger.match_classes,
        copy_priors=ledger.copy_priors,
        drafting=drafting,
        copies=copies,
        matches=matches,
        temperatures=temperatures,
        NODES=ledger.nodes,
        FIRST_RIVAL=ledger.first_rival,
        SIZE=ledger.size,
        BLOCK_NODES=triton.next_power_of_2(ledger.nodes),
        num_warps=1,
    )


weigh_rivals = Op(launch, reference)
