"""Tallies the bets of each request's last step against the text that has followed."""

import torch
import triton
import triton.language as tl

from dflash_kernels.calibration.state import MEMORY, OWN_DECAY, PRIOR, UNIT, Ledger, load_ratio
from dflash_kernels.op import Op

_BLOCK = 512


def reference(
    ledger: Ledger,
    drafting: torch.Tensor,  # [requests]: the req_idx, or -1
    history: torch.Tensor,  # [max_num_reqs, max length]
    lengths: torch.Tensor,  # [max_num_reqs]
) -> None:
    active, steps = drafting[drafting >= 0], ledger.bet_steps
    tokens, classes, stakes = ledger.bets[active].unbind(1)
    start = ledger.placed_at[active][:, None]
    places = (start + steps).clamp(max=history.shape[1] - 1)
    won = tokens == history[active[:, None], places]
    is_settled = steps < lengths[active][:, None] - start
    # A copied token was a bet only if the text followed the copy that far.
    followed = won[:, : ledger.nodes].cumprod(1).sum(1, keepdim=True)
    is_settled[:, : ledger.first_drafted] &= steps[: ledger.first_drafted] <= followed
    stakes = torch.where(is_settled, stakes, 0)
    hits = torch.where(won & (stakes > 0), UNIT, 0)
    ledger.tallies.index_add_(0, classes.flatten(), torch.stack([hits, stakes], 2).flatten(0, 1))
    ledger.tallies[ledger.tallies[:, 1] > MEMORY] //= 2

    first = slice(ledger.first_drafted, ledger.first_drafted + ledger.candidates)
    expected = stakes[:, first] * ledger.ratios()[classes[:, first]]
    own = torch.stack([hits[:, first].sum(1), expected.sum(1)], 1)
    ledger.own_tallies[active] = ledger.own_tallies[active] * OWN_DECAY + own


@triton.jit
def _tally(
    tallies,
    bets,
    placed_at,
    bet_steps,
    drafting,
    history,
    max_length,
    lengths,
    NODES: tl.constexpr,
    FIRST_DRAFTED: tl.constexpr,
    SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    req_idx = tl.load(drafting + tl.program_id(0))
    if req_idx < 0:
        return
    bets += req_idx * 3 * SIZE
    start = tl.load(placed_at + req_idx)
    known = tl.minimum(tl.load(lengths + req_idx), max_length) - start
    text = history + req_idx * max_length + start

    node = tl.arange(0, BLOCK_NODES)
    is_known = (node < NODES) & (node < known)
    agrees = is_known & (tl.load(bets + node, is_known, 0) == tl.load(text + node, is_known, 0))
    followed = tl.min(tl.where(agrees, BLOCK_NODES, node), 0)
    for first in range(0, SIZE, BLOCK):
        bet = first + tl.arange(0, BLOCK)
        step = tl.load(bet_steps + bet, bet < SIZE, 0)
        stake = tl.load(bets + 2 * SIZE + bet, bet < SIZE, 0)
        is_settled = (stake > 0) & (step < known) & ((bet >= FIRST_DRAFTED) | (step <= followed))
        won = tl.load(bets + bet, is_settled, 0) == tl.load(text + step, is_settled, 0)
        tally = tallies + 2 * tl.load(bets + SIZE + bet, is_settled, 0)
        tl.atomic_add(tally, tl.full([BLOCK], UNIT, tl.int64), is_settled & won, sem="relaxed")
        tl.atomic_add(tally + 1, stake, is_settled, sem="relaxed")


@triton.jit
def _halve(tallies, CLASSES: tl.constexpr, MEMORY: tl.constexpr, BLOCK: tl.constexpr):
    exists = tl.arange(0, BLOCK) < CLASSES
    tally = tallies + 2 * tl.arange(0, BLOCK)
    hits, expected = tl.load(tally, exists, 0), tl.load(tally + 1, exists, 0)
    tl.store(tally, hits >> 1, expected > MEMORY)
    tl.store(tally + 1, expected >> 1, expected > MEMORY)


@triton.jit
def _tally_own(
    own_tallies,
    tallies,
    bets,
    placed_at,
    drafting,
    history,
    max_length,
    lengths,
    FIRST_DRAFTED: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    PRIOR: tl.constexpr,
    DECAY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    req_idx = tl.load(drafting + tl.program_id(0))
    if req_idx < 0:
        return
    start = tl.load(placed_at + req_idx)
    is_known = start < tl.minimum(tl.load(lengths + req_idx), max_length)
    truth = tl.load(history + req_idx * max_length + start, is_known, 0)
    bet = bets + req_idx * 3 * SIZE + FIRST_DRAFTED + tl.arange(0, BLOCK)
    is_settled = is_known & (tl.arange(0, BLOCK) < COUNT)
    stake = tl.load(bet + 2 * SIZE, is_settled, 0)
    won = (stake > 0) & (tl.load(bet, is_settled, 0) == truth)
    ratio = load_ratio(tallies, tl.load(bet + SIZE, is_settled, 0), is_settled, PRIOR)
    own = own_tallies + 2 * req_idx
    tl.store(own, tl.load(own) * DECAY + tl.sum(tl.where(won, UNIT, 0), 0))
    tl.store(own + 1, tl.load(own + 1) * DECAY + tl.sum(stake.to(tl.float32) * ratio, 0))


def launch(
    ledger: Ledger, drafting: torch.Tensor, history: torch.Tensor, lengths: torch.Tensor
) -> None:
    texts = (drafting, history, history.stride(0), lengths)
    sizes = {"FIRST_DRAFTED": ledger.first_drafted, "SIZE": ledger.size, "UNIT": UNIT}
    _tally[(len(drafting),)](
        ledger.tallies,
        ledger.bets,
        ledger.placed_at,
        ledger.bet_steps,
        *texts,
        **sizes,
        NODES=ledger.nodes,
        BLOCK_NODES=triton.next_power_of_2(ledger.nodes),
        BLOCK=_BLOCK,
    )
    classes = len(ledger.tallies)
    _halve[(1,)](ledger.tallies, classes, MEMORY, triton.next_power_of_2(classes))
    _tally_own[(len(drafting),)](
        ledger.own_tallies,
        ledger.tallies,
        ledger.bets,
        ledger.placed_at,
        *texts,
        **sizes,
        COUNT=ledger.candidates,
        PRIOR=PRIOR,
        DECAY=OWN_DECAY,
        BLOCK=triton.next_power_of_2(ledger.candidates),
        num_warps=1,
    )


settle_bets = Op(launch, reference)
