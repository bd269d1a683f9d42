"""The kernels that learn from the text. `dflash_kernels` has the specification of each."""

import numpy as np
import torch

from dflash_kernels.calibration.state import (
    ALONE,
    CEILING,
    CLASSES,
    COPY_CLASSES,
    DRAFT_BINS,
    FIRST_RIVAL_CLASS,
    MEMORY,
    OWN_DECAY,
    PRIOR,
    RIVAL_PRIOR,
    UNIT,
    WAYS,
    Ledger,
)
from dflash_plugin.cpu.native.lang import Floats, Ints, helper
from dflash_plugin.cpu.native.launch import Kernel

Tensor = torch.Tensor


@helper
def _ratio(tallies: Ints, kind: int) -> np.float32:
    return np.float32(tallies[2 * kind] + PRIOR) / np.float32(tallies[2 * kind + 1] + PRIOR)


@Kernel
def _settle_bets(
    tallies: Ints,
    own_tallies: Floats,
    bets: Ints,
    placed_at: Ints,
    bet_steps: Ints,
    drafting: Ints,
    history: Ints,
    lengths: Ints,
    requests: int,
    size: int,
    nodes: int,
    first_drafted: int,
    candidates: int,
    max_length: int,
) -> None:
    for is_own in range(2):  # A request's own tally is measured against the updated common one.
        for request in range(requests):
            req_idx = drafting[request]
            if req_idx < 0:
                continue
            tokens = bets + req_idx * 3 * size
            start, followed = placed_at[req_idx], 0
            text, known = history + req_idx * max_length, lengths[req_idx] - start
            while (
                followed < min(nodes, known)
                and tokens[followed] == text[min(start + followed, max_length - 1)]
            ):
                followed += 1
            hits = expected = np.float32(0)
            first = first_drafted if is_own else 0
            end = first_drafted + candidates if is_own else size
            for i in range(first, end):
                step, kind, stake = bet_steps[i], tokens[size + i], tokens[2 * size + i]
                if stake and step < known and (i >= first_drafted or step <= followed):
                    won = UNIT if tokens[i] == text[min(start + step, max_length - 1)] else 0
                    if is_own:
                        hits, expected = hits + won, expected + stake * _ratio(tallies, kind)
                    else:
                        tallies[2 * kind] += won
                        tallies[2 * kind + 1] += stake
            if is_own:
                own_tallies[2 * req_idx] = own_tallies[2 * req_idx] * OWN_DECAY + hits
                own_tallies[2 * req_idx + 1] = own_tallies[2 * req_idx + 1] * OWN_DECAY + expected
        for kind in range(0 if is_own else 2 * CLASSES):
            if tallies[2 * kind + 1] > MEMORY:
                tallies[2 * kind] >>= 1
                tallies[2 * kind + 1] >>= 1


@helper
def _place(bets: Ints, size: int, i: int, token: int, kind: int, prior: np.float32) -> None:
    bets[i], bets[size + i], bets[2 * size + i] = token, kind, int(prior * UNIT)


@Kernel
def _place_bets(
    weighed: Floats,
    chances: Floats,
    alone: Floats,
    bets: Ints,
    placed_at: Ints,
    tallies: Ints,
    own_tallies: Floats,
    match_classes: Ints,
    support_floors: Floats,
    copy_priors: Floats,
    drafting: Ints,
    ids: Ints,
    edges: Floats,
    copies: Ints,
    matches: Ints,
    lengths: Ints,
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
        req_idx = drafting[request]
        if req_idx < 0:
            continue
        own, offset = bets + req_idx * 3 * size, CLASSES * (temperatures[req_idx] > 0)
        placed_at[req_idx] = lengths[req_idx]
        for i in range(nodes, size):
            _place(own, size, i, 0, 0, np.float32(0))
        trust = min((own_tallies[2 * req_idx] + PRIOR) / (own_tallies[2 * req_idx + 1] + PRIOR), 1)
        for step in range(depth):
            row = request * depth + step
            first_class = COPY_CLASSES + DRAFT_BINS * (step > 0 and not is_lattice) + offset
            for i in range(columns * count):
                prior = edges[row * columns * count + i]
                prior = min(prior, np.float32(1)) if prior > 0 else np.float32(0)
                kind = first_class + int(np.sqrt(prior) * np.float32(DRAFT_BINS - 0.01))
                weighed[row * columns * count + i] = min(
                    prior * _ratio(tallies, kind) * trust, CEILING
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
            token, kind = copies[request * nodes + step], match_classes[matches[request] + step]
            prior = copy_priors[kind + ALONE] if matches[request] else np.float32(0)
            _place(own, size, step, token, kind + ALONE + offset, prior)
            chance = alone[req_idx * nodes + step] = min(
                prior * _ratio(tallies, kind + ALONE + offset), CEILING
            )
            if step < depth:
                row, support = request * depth + step, 0.0
                for i in range(count):
                    for column in range(columns if ids[row * count + i] == token else 0):
                        weight = edges[(row * columns + column) * count + i]
                        support += weight / columns if weight > 0 else 0
                for i in range(ALONE - 1):
                    if support > support_floors[i]:
                        kind += 1
                prior = copy_priors[kind] if matches[request] else np.float32(0)
                _place(own, size, nodes + step, token, kind + offset, prior)
                chance = min(prior * _ratio(tallies, kind + offset), CEILING)
            chances[request * nodes + step] = chance


def settle_bets(ledger: Ledger, drafting: Tensor, history: Tensor, lengths: Tensor) -> None:
    _settle_bets(
        tallies=ledger.tallies,
        own_tallies=ledger.own_tallies,
        bets=ledger.bets,
        placed_at=ledger.placed_at,
        bet_steps=ledger.bet_steps,
        drafting=drafting,
        history=history,
        lengths=lengths,
        requests=len(drafting),
        size=ledger.size,
        nodes=ledger.nodes,
        first_drafted=ledger.first_drafted,
        candidates=ledger.candidates,
        max_length=history.shape[1],
    )


def place_bets(
    edge_chances: Tensor,
    copy_chances: Tensor,
    ledger: Ledger,
    drafting: Tensor,
    ids: Tensor,
    edges: Tensor,
    copies: Tensor,
    matches: Tensor,
    lengths: Tensor,
    temperatures: Tensor,
) -> None:
    _place_bets(
        weighed=edge_chances,
        chances=copy_chances,
        alone=ledger.copy_chances,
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
        requests=edges.shape[0],
        depth=edges.shape[1],
        columns=edges.shape[2],
        count=edges.shape[3],
        nodes=ledger.nodes,
        shared=ledger.shared,
        learnt=ledger.learnt,
        size=ledger.size,
        is_lattice=ledger.is_lattice,
    )


@Kernel
def _weigh_rivals(
    ids: Ints,
    edges: Floats,
    bets: Ints,
    tallies: Ints,
    first_chances: Floats,
    match_classes: Ints,
    copy_priors: Floats,
    drafting: Ints,
    copies: Ints,
    matches: Ints,
    temperatures: Floats,
    requests: int,
    nodes: int,
    first_rival: int,
    size: int,
) -> None:
    for request in range(requests):
        req_idx = drafting[request]
        if req_idx < 0:
            continue
        own_ids = ids + request * nodes * WAYS
        own_edges = edges + request * nodes * WAYS * WAYS
        for i in range(nodes * WAYS):
            own_ids[i] = -1
        for i in range(nodes * WAYS * WAYS):
            own_edges[i] = 0.0
        offset = CLASSES if temperatures[req_idx] > 0 else 0
        for way in range(1, WAYS):
            match = matches[way * requests + request]
            if not match:
                continue
            copy = copies + (way * requests + request) * nodes
            is_tied = 1 if match == matches[request] else 0
            kind = FIRST_RIVAL_CLASS + ((way - 1) * 3 + min(match, 3) - 1) * 2 + is_tied + offset
            prior = np.float32(RIVAL_PRIOR)
            _place(bets + req_idx * 3 * size, size, first_rival + way - 1, copy[0], kind, prior)
            first_fails = 1 - first_chances[req_idx * nodes]
            own_ids[way] = copy[0]
            own_edges[way] = min(prior * _ratio(tallies, kind) / first_fails, CEILING)
            for step in range(1, nodes):
                kind = match_classes[match + step] + ALONE
                chance = copy_priors[kind] * _ratio(tallies, kind + offset)
                own_ids[step * WAYS + way] = copy[step]
                own_edges[(step * WAYS + way) * WAYS + way] = min(chance, CEILING)


def weigh_rivals(
    ids: Tensor,
    edges: Tensor,
    ledger: Ledger,
    drafting: Tensor,
    copies: Tensor,
    matches: Tensor,
    temperatures: Tensor,
) -> None:
    _weigh_rivals(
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
        requests=len(drafting),
        nodes=ledger.nodes,
        first_rival=ledger.first_rival,
        size=ledger.size,
    )


@Kernel
def _judge_guesses(
    counts: Ints,
    last_guesses: Ints,
    guessed_at: Ints,
    guesses: Ints,
    drafting: Ints,
    history: Ints,
    lengths: Ints,
    requests: int,
    guess_stride: int,
    max_length: int,
) -> None:
    for request in range(requests):
        req_idx = drafting[request]
        if req_idx < 0:
            continue
        position = guessed_at[req_idx]
        if position < min(lengths[req_idx], max_length):
            counts[1] += 1
            if history[req_idx * max_length + position] == last_guesses[req_idx]:
                counts[0] += 1
        last_guesses[req_idx] = guesses[request * guess_stride]
        guessed_at[req_idx] = lengths[req_idx]


def judge_guesses(
    counts: Tensor,
    last_guesses: Tensor,
    guessed_at: Tensor,
    guesses: Tensor,
    drafting: Tensor,
    history: Tensor,
    lengths: Tensor,
) -> None:
    _judge_guesses(
        counts=counts,
        last_guesses=last_guesses,
        guessed_at=guessed_at,
        guesses=guesses,
        drafting=drafting,
        history=history,
        lengths=lengths,
        requests=len(drafting),
        guess_stride=guesses.stride(0),
        max_length=history.stride(0),
    )
