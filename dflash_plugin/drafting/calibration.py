"""Turns the draft's confidence and a lookup's match into chances of acceptance, learnt in service.

Every candidate is a bet on a token to come, with a prior probability and a class. The text settles
it a step later, whether or not it was verified. A prior is then scaled by its class's hits over
its expected hits. Tallies are integers, so that all ranks hold the same ones.
"""

import torch
import torch.nn.functional as F

from dflash_kernels.lookup import MAX_MATCH
from dflash_plugin.drafting.texts import NEVER, Texts

UNIT = 1 << 12  # A tally's count for one hit.
PRIOR = 3 * UNIT  # Hits, all of them expected, that every class starts with.
MEMORY = 2048 * UNIT  # A class's tallies are halved on passing this.
CEILING = 0.985
OWN_DECAY = 0.98  # Of a request's own tallies, at each step.

_MATCH_FLOORS = (1, 2, 3, 4, 6, 8, 12, 16, 24, MAX_MATCH)
_SUPPORT_FLOORS = (1e-9, 0.03, 0.15, 0.5)  # Of the draft's probability for the copied token.
_SUPPORTS = (0.0, 0.01, 0.08, 0.3, 0.75)
ALONE = len(_SUPPORTS)  # The draft has no say.
COPY_CLASSES = (len(_MATCH_FLOORS) + 1) * (ALONE + 1)
DRAFT_BINS = 12
CLASSES = COPY_CLASSES + 2 * DRAFT_BINS  # The first depth apart; and all again when sampling.


def _copy_priors() -> list[float]:
    priors = []
    for size in (0, *_MATCH_FLOORS):
        alone = size / (size + 3)
        priors += [alone**2, *(1 - (1 - alone) * (1 - q) for q in _SUPPORTS[1:]), alone]
    return priors


class Calibration:
    def __init__(
        self, texts: Texts, nodes: int, depth: int, candidates: int, is_lattice: bool
    ) -> None:
        self._texts, self._nodes, self._is_lattice = texts, nodes, is_lattice
        self._shared = min(nodes, depth)  # Depths at which both sources have a say.
        # Deeper in a lattice, a bet would depend on the candidate before it.
        self._learnt = 1 if is_lattice else depth
        rows = len(texts.lengths) + 1  # State -1 gets the last row.
        with torch.device(texts.lengths.device):
            self._steps = torch.arange(max(nodes, depth))
            drafted = self._steps[: self._learnt].repeat_interleave(candidates)
            self._bet_steps = torch.cat([self._steps[:nodes], self._steps[: self._shared], drafted])
            self._is_copy = torch.arange(len(self._bet_steps)) < nodes + self._shared
            self._first_drafted = slice(nodes + self._shared, nodes + self._shared + candidates)
            deeper = (self._steps[:depth] > 0) * (not is_lattice)
            self._draft_classes = (COPY_CLASSES + deeper * DRAFT_BINS)[:, None, None]
            sizes, floors = torch.arange(MAX_MATCH + nodes), torch.tensor(_MATCH_FLOORS)
            self._match_classes = torch.bucketize(sizes, floors, right=True) * (ALONE + 1)
            self._support_floors = torch.tensor(_SUPPORT_FLOORS)
            self._copy_priors = torch.tensor(_copy_priors())

            self._tallies = torch.zeros(2 * CLASSES, 2, dtype=torch.int64)  # Hits, expected.
            self._own_tallies = torch.zeros(rows, 2)  # Each request's, for the first depth.
            self._bets = torch.zeros(rows, 3, len(self._bet_steps), dtype=torch.int64)
            self._placed_at = torch.full((rows,), NEVER, dtype=torch.int32)
            self.copy_chances = torch.zeros(rows, nodes)  # What lookup alone would have offered.

    def forget(self, state: int) -> None:
        self._placed_at[state] = NEVER
        self._own_tallies[state] = 0

    def settle(self, drafting: torch.Tensor) -> None:
        """Tally the bets of these requests' last step."""
        tokens, classes, stakes = self._bets[drafting].unbind(1)
        start = self._placed_at[drafting][:, None]
        known = torch.where(drafting >= 0, self._texts.lengths[drafting], 0)[:, None] - start
        places = (start + self._bet_steps).clamp(max=self._texts.tokens.shape[1] - 1)
        won = tokens == self._texts.tokens[drafting[:, None], places]
        followed = won[:, : self._nodes].cumprod(1).sum(1, keepdim=True)
        settled = (self._bet_steps < known) & (self._bet_steps * self._is_copy <= followed)
        stakes = stakes * settled
        outcomes = torch.stack([won * stakes.sign() * UNIT, stakes], -1)
        self._tallies.index_add_(0, classes.flatten(), outcomes.flatten(0, 1))
        self._tallies >>= self._tallies[:, 1:] > MEMORY

        ratios = self._ratios()[classes[:, self._first_drafted]]
        own = outcomes[:, self._first_drafted].float()
        own[..., 1] *= ratios
        self._own_tallies[drafting] = self._own_tallies[drafting] * OWN_DECAY + own.sum(1)

    def _ratios(self) -> torch.Tensor:
        tallies = self._tallies + PRIOR
        return tallies[:, 0] / tallies[:, 1]

    def weigh(
        self,
        drafting: torch.Tensor,
        ids: torch.Tensor,  # [requests, depth, candidates]; the depth is 0 without a draft pass
        edges: torch.Tensor,  # [requests, depth, 1 or predecessors, candidates]
        copies: torch.Tensor,  # [requests, nodes]
        matches: torch.Tensor,  # [requests]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The chances of `edges` and of `copies`. It places this step's bets."""
        ratios, edges = self._ratios(), edges.nan_to_num()  # Padding rows may hold anything.
        offset = (self._texts.temperatures[drafting] > 0)[:, None] * CLASSES
        found = (matches > 0)[:, None]
        by_match = self._match_classes[matches[:, None] + self._steps[: self._nodes]]
        tokens, classes = copies, by_match + ALONE
        if has_draft := ids.shape[1] > 0:
            shared = copies[:, : self._shared]
            agrees = ids[:, : self._shared] == shared[:, :, None]
            support = (edges[:, : self._shared].mean(2) * agrees).sum(2)
            supported = by_match[:, : self._shared] + torch.bucketize(support, self._support_floors)
            tokens, classes = torch.cat([copies, shared], 1), torch.cat([classes, supported], 1)
        priors = self._copy_priors[classes] * found
        classes = classes + offset
        chances = (priors * ratios[classes]).clamp(max=CEILING)
        self.copy_chances[drafting] = chances[:, : self._nodes]

        if has_draft:
            chances = torch.cat(
                [chances[:, self._nodes :], chances[:, self._shared : self._nodes]], 1
            )
            bins = (edges.sqrt() * (DRAFT_BINS - 0.01)).long()
            edge_classes = bins + self._draft_classes + offset[:, :, None, None]
            tokens = torch.cat([tokens, ids[:, : self._learnt].flatten(1)], 1)
            classes = torch.cat([classes, edge_classes[:, : self._learnt, 0].flatten(1)], 1)
            priors = torch.cat([priors, edges[:, : self._learnt, 0].flatten(1)], 1)
            # A request on which the draft does worse than usual gets less from it.
            own = self._own_tallies[drafting] + PRIOR
            trust = (own[:, 0] / own[:, 1]).clamp(max=1)[:, None, None, None]
            edges = (edges * ratios[edge_classes] * trust).clamp(max=CEILING)

        bets = torch.stack([tokens, classes, (priors * UNIT).long()], 1)
        self._bets[drafting] = (
            bets if has_draft else F.pad(bets, (0, len(self._bet_steps) - self._nodes))
        )
        self._placed_at[drafting] = self._texts.lengths[drafting]
        return edges, chances
