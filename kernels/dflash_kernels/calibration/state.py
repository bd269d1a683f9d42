"""The books of calibration, which `place_bets` and `settle_bets` keep.

Every candidate is a bet on a token to come, with a prior probability and a class. The text settles
it a step later, whether or not it was verified. A prior is then scaled by its class's hits over
its expected hits. Tallies are integers, so that all ranks hold the same ones.
"""

import torch
import triton
import triton.language as tl

from dflash_kernels.tree.lookup import MAX_MATCH

NEVER = 1 << 30  # A length that no text reaches.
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
WAYS = 4  # Of continuing, that lookup offers when it proposes alone. The first has rivals.
RIVAL_PRIOR = 0.125
FIRST_RIVAL_CLASS = COPY_CLASSES + 2 * DRAFT_BINS  # The draft's first depth has bins of its own.
CLASSES = FIRST_RIVAL_CLASS + (WAYS - 1) * 3 * 2  # And all again when sampling.


def rival_class(way: int, match: int, is_tied: bool) -> int:
    """By its rank, a match of 1, 2 or more tokens, and whether the first way's is no longer."""
    return FIRST_RIVAL_CLASS + ((way - 1) * 3 + min(match, 3) - 1) * 2 + int(is_tied)


def _copy_priors() -> list[float]:
    priors = []
    for size in (0, *_MATCH_FLOORS):
        alone = size / (size + 3)
        priors += [alone**2, *(1 - (1 - alone) * (1 - q) for q in _SUPPORTS[1:]), alone]
    return priors


class Ledger:
    """A request's bets lie in four runs.

    They are `nodes` copied tokens as lookup alone rates them; the first `shared` of those again,
    rated with the draft's support; the draft's candidates at its first `learnt` depths; and the
    first token of each of lookup's rivals.
    """

    def __init__(
        self,
        max_num_reqs: int,
        nodes: int,
        depth: int,
        candidates: int,
        is_lattice: bool,
        device: str | torch.device,
    ) -> None:
        self.nodes = nodes
        self.candidates = candidates
        self.is_lattice = is_lattice
        self.shared = min(nodes, depth)
        # Deeper in a lattice, a bet would depend on the candidate before it.
        self.learnt = 1 if is_lattice else depth
        self.first_drafted = nodes + self.shared
        self.first_rival = self.first_drafted + self.learnt * candidates
        self.size = self.first_rival + WAYS - 1
        with torch.device(device):
            drafted = torch.arange(self.learnt).repeat_interleave(candidates)
            rivals = torch.zeros(WAYS - 1, dtype=torch.int64)
            runs = [torch.arange(nodes), torch.arange(self.shared), drafted, rivals]
            self.bet_steps = torch.cat(runs)
            match_sizes = torch.arange(MAX_MATCH + nodes)
            match_bins = torch.bucketize(match_sizes, torch.tensor(_MATCH_FLOORS), right=True)
            self.match_classes = match_bins * (ALONE + 1)
            self.support_floors = torch.tensor(_SUPPORT_FLOORS)
            self.copy_priors = torch.tensor(_copy_priors())

            self.tallies = torch.zeros(2 * CLASSES, 2, dtype=torch.int64)  # Hits, expected.
            self.own_tallies = torch.zeros(max_num_reqs, 2)  # For the first depth.
            # Each bet's token, class and stake.
            self.bets = torch.zeros(max_num_reqs, 3, self.size, dtype=torch.int64)
            self.placed_at = torch.full((max_num_reqs,), NEVER, dtype=torch.int32)
            self.copy_chances = torch.zeros(max_num_reqs, nodes)  # What lookup alone would offer.

    def ratios(self) -> torch.Tensor:
        """Each class's hits over its expected hits."""
        hits, expected = (self.tallies + PRIOR).unbind(1)
        return hits / expected

    def forget_request(self, req_idx: int) -> None:
        # Assigning a number to an element would make the host wait for a GPU.
        self.placed_at[req_idx].fill_(NEVER)
        self.own_tallies[req_idx].zero_()

    def reset(self) -> None:
        self.tallies.zero_()
        self.own_tallies.zero_()
        self.placed_at.fill_(NEVER)


@triton.jit
def load_ratio(tallies, classes, exists, PRIOR: tl.constexpr):
    hits = tl.load(tallies + 2 * classes, exists, 0) + PRIOR
    expected = tl.load(tallies + 2 * classes + 1, exists, 0) + PRIOR
    return hits.to(tl.float32) / expected.to(tl.float32)
