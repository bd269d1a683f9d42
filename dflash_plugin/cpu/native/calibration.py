"""`drafting.calibration` in two launches; its fifty small operations would be 5% of a step."""

import numpy as np
import torch

from dflash_plugin.cpu.native.lang import Floats, Ints, helper
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.drafting.calibration import (
    ALONE,
    CEILING,
    CLASSES,
    COPY_CLASSES,
    DRAFT_BINS,
    MEMORY,
    OWN_DECAY,
    PRIOR,
    UNIT,
    Calibration,
)  # fmt: skip


@helper
def _ratio(tallies: Ints, kind: int) -> np.float32:
    return np.float32(tallies[2 * kind] + PRIOR) / np.float32(tallies[2 * kind + 1] + PRIOR)


@Kernel
def _settle(
    tallies: Ints, own_tallies: Floats, bets: Ints, placed_at: Ints, bet_steps: Ints,
    drafting: Ints, history: Ints, lengths: Ints, requests: int, size: int, nodes: int,
    first_drafted: int, candidates: int, max_length: int,
) -> None:  # fmt: skip
    for is_own in range(2):  # A request's own tally is measured against the updated common one.
        for request in range(requests):
            state = drafting[request]
            if state < 0:
                continue
            tokens = bets + state * 3 * size
            start, followed = placed_at[state], 0
            text, known = history + state * max_length, lengths[state] - start
            while (
                followed < min(nodes, known)
                and tokens[followed] == text[min(start + followed, max_length - 1)]
            ):
                followed += 1
            hits = expected = np.float32(0)
            for i in range(first_drafted * is_own, first_drafted + candidates if is_own else size):
                step, kind, stake = bet_steps[i], tokens[size + i], tokens[2 * size + i]
                if stake and step < known and (i >= first_drafted or step <= followed):
                    won = UNIT * (tokens[i] == text[min(start + step, max_length - 1)])
                    if is_own:
                        hits, expected = hits + won, expected + stake * _ratio(tallies, kind)
                    else:
                        tallies[2 * kind] += won
                        tallies[2 * kind + 1] += stake
            if is_own:
                own_tallies[2 * state] = own_tallies[2 * state] * OWN_DECAY + hits
                own_tallies[2 * state + 1] = own_tallies[2 * state + 1] * OWN_DECAY + expected
        for kind in range(0 if is_own else 2 * CLASSES):
            if tallies[2 * kind + 1] > MEMORY:
                tallies[2 * kind] >>= 1
                tallies[2 * kind + 1] >>= 1


@helper
def _place(bets: Ints, size: int, i: int, token: int, kind: int, prior: np.float32) -> None:
    bets[i], bets[size + i], bets[2 * size + i] = token, kind, int(prior * UNIT)


@Kernel
def _weigh(
    weighed: Floats, chances: Floats, alone: Floats, bets: Ints, placed_at: Ints, tallies: Ints,
    own_tallies: Floats, match_classes: Ints, support_floors: Floats, copy_priors: Floats,
    drafting: Ints, ids: Ints, edges: Floats, copies: Ints, matches: Ints, lengths: Ints,
    temperatures: Floats, requests: int, depth: int, columns: int, count: int, nodes: int,
    shared: int, learnt: int, size: int, is_lattice: int,
) -> None:  # fmt: skip
    for request in range(requests):
        state = drafting[request]
        if state < 0:
            continue
        own, offset = bets + state * 3 * size, CLASSES * (temperatures[state] > 0)
        placed_at[state] = lengths[state]
        for i in range(nodes, size):
            _place(own, size, i, 0, 0, np.float32(0))
        trust = min((own_tallies[2 * state] + PRIOR) / (own_tallies[2 * state + 1] + PRIOR), 1)
        for step in range(depth):
            row = request * depth + step
            first_class = COPY_CLASSES + DRAFT_BINS * (step > 0 and not is_lattice) + offset
            for i in range(columns * count):
                prior = edges[row * columns * count + i]
                prior = prior if prior > 0 else np.float32(0)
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
            chance = alone[state * nodes + step] = min(
                prior * _ratio(tallies, kind + ALONE + offset), CEILING
            )
            if step < depth:
                row, support = request * depth + step, 0.0
                for i in range(count):
                    for column in range(columns if ids[row * count + i] == token else 0):
                        support += edges[(row * columns + column) * count + i] / columns
                for i in range(ALONE - 1):
                    kind += support > support_floors[i]
                prior = copy_priors[kind] if matches[request] else np.float32(0)
                _place(own, size, nodes + step, token, kind + offset, prior)
                chance = min(prior * _ratio(tallies, kind + offset), CEILING)
            chances[request * nodes + step] = chance


class NativeCalibration(Calibration):
    def settle(self, drafting: torch.Tensor) -> None:
        first = self._first_drafted
        _settle(
            self._tallies, self._own_tallies, self._bets, self._placed_at, self._bet_steps,
            drafting, self._texts.tokens, self._texts.lengths, len(drafting), len(self._bet_steps),
            self._nodes, first.start, first.stop - first.start, self._texts.tokens.shape[1],
        )  # fmt: skip

    def weigh(
        self,
        drafting: torch.Tensor,
        ids: torch.Tensor,
        edges: torch.Tensor,
        copies: torch.Tensor,
        matches: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        weighed = torch.empty(edges.shape, dtype=torch.float32)
        chances = torch.empty(copies.shape, dtype=torch.float32)
        _weigh(
            weighed, chances, self.copy_chances, self._bets, self._placed_at, self._tallies,
            self._own_tallies, self._match_classes, self._support_floors, self._copy_priors,
            drafting, ids, edges.contiguous(), copies, matches, self._texts.lengths,
            self._texts.temperatures, *edges.shape, self._nodes, self._shared, self._learnt,
            len(self._bet_steps), self._is_lattice,
        )  # fmt: skip
        return weighed, chances
