"""The books of calibration, which `calibrate_probs` and `update_calibration` keep.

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
MAX_COUNT = 2048 * UNIT  # A class's tallies are halved on passing this.
CEILING = 0.985
REQ_DECAY = 0.98  # Of a request's own tallies, at each step.

_MATCH_FLOORS = (1, 2, 3, 4, 6, 8, 12, 16, 24, MAX_MATCH)
_SUPPORT_FLOORS = (1e-9, 0.03, 0.15, 0.5)  # Of the draft's probability for the copied token.
_SUPPORTS = (0.0, 0.01, 0.08, 0.3, 0.75)
ALONE = len(_SUPPORTS)  # The draft has no say.
NGRAM_CLASSES = (len(_MATCH_FLOORS) + 1) * (ALONE + 1)
DRAFT_BINS = 12
MAX_NGRAM_BRANCHES = (
    4  # Of continuing, that lookup offers when it proposes alone. The first has rivals.
)
BRANCH_PRIOR = 0.125
FIRST_BRANCH_CLASS = NGRAM_CLASSES + 2 * DRAFT_BINS  # The draft's first depth has bins of its own.
CLASSES = FIRST_BRANCH_CLASS + (MAX_NGRAM_BRANCHES - 1) * 3 * 2  # And all again when sampling.


def branch_class(branch: int, match: int, is_tied: bool) -> int:
    """By its rank, a match of 1, 2 or more tokens, and whether the first way's is no longer."""
    return FIRST_BRANCH_CLASS + ((branch - 1) * 3 + min(match, 3) - 1) * 2 + int(is_tied)


def _ngram_priors() -> list[float]:
    priors = []
    for size in (0, *_MATCH_FLOORS):
        alone = size / (size + 3)
        priors += [alone**2, *(1 - (1 - alone) * (1 - q) for q in _SUPPORTS[1:]), alone]
    return priors


class CalibrationState:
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
        self.first_branch = self.first_drafted + self.learnt * candidates
        self.size = self.first_branch + MAX_NGRAM_BRANCHES - 1
        with torch.device(device):
            drafted = torch.arange(self.learnt).repeat_interleave(candidates)
            branches = torch.zeros(MAX_NGRAM_BRANCHES - 1, dtype=torch.int64)
            runs = [torch.arange(nodes), torch.arange(self.shared), drafted, branches]
            self.prediction_steps = torch.cat(runs)
            match_sizes = torch.arange(MAX_MATCH + nodes)
            match_bins = torch.bucketize(match_sizes, torch.tensor(_MATCH_FLOORS), right=True)
            self.match_classes = match_bins * (ALONE + 1)
            self.support_floors = torch.tensor(_SUPPORT_FLOORS)
            self.ngram_priors = torch.tensor(_ngram_priors())

            self.hit_counts = torch.zeros(2 * CLASSES, 2, dtype=torch.int64)  # Hits, expected.
            self.req_hit_counts = torch.zeros(max_num_reqs, 2)  # For the first depth.
            # Each bet's token, class and stake.
            self.predictions = torch.zeros(max_num_reqs, 3, self.size, dtype=torch.int64)
            self.predicted_at = torch.full((max_num_reqs,), NEVER, dtype=torch.int32)
            self.ngram_probs = torch.zeros(max_num_reqs, nodes)  # What lookup alone would offer.

    def ratios(self) -> torch.Tensor:
        """Each class's hits over its expected hits."""
        hits, expected = (self.hit_counts + PRIOR).unbind(1)
        return hits / expected

    def forget_request(self, req_idx: int) -> None:
        # Assigning a number to an element would make the host wait for a GPU.
        self.predicted_at[req_idx].fill_(NEVER)
        self.req_hit_counts[req_idx].zero_()

    def reset(self) -> None:
        self.hit_counts.zero_()
        self.req_hit_counts.zero_()
        self.predicted_at.fill_(NEVER)


@triton.jit
def load_ratio(hit_counts, classes, exists, PRIOR: tl.constexpr):
    hits = tl.load(hit_counts + 2 * classes, exists, 0) + PRIOR
    expected = tl.load(hit_counts + 2 * classes + 1, exists, 0) + PRIOR
    return hits.to(tl.float32) / expected.to(tl.float32)
