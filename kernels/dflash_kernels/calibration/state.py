"""How often each class of prediction has come true.

Every candidate is a prediction of a later token, with a prior probability and a class. The text
shows a step later whether it was right, verified or not. A prior is then scaled by its class's hits
over its expected hits. The counts are integers, so that all ranks hold the same ones.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.op import Array
from dflash_kernels.tree.lookup import MAX_MATCH

NEVER = 1 << 30  # A length that no text reaches.
UNIT = 1 << 12  # The count of one hit.
PRIOR = 3 * UNIT  # Hits, all of them expected, that every class starts with.
MAX_COUNT = 2048 * UNIT  # A class's counts are halved on passing this.
CEILING = 0.985
REQ_DECAY = 0.98  # Of a request's own counts, at each step.

_MATCH_FLOORS = (1, 2, 3, 4, 6, 8, 12, 16, 24, MAX_MATCH)
_SUPPORT_FLOORS = (1e-9, 0.03, 0.15, 0.5)  # Of the draft's probability for lookup's token.
_SUPPORTS = (0.0, 0.01, 0.08, 0.3, 0.75)
ALONE = len(_SUPPORTS)  # The draft has no say.
NGRAM_CLASSES = (len(_MATCH_FLOORS) + 1) * (ALONE + 1)
DRAFT_BINS = 12
DRAFT_DEPTHS = 8  # Each has bins of its own. Deeper candidates share the last one's.
MAX_NGRAM_BRANCHES = 4  # The continuations that lookup offers when it proposes alone.
BRANCH_PRIOR = 0.125
FIRST_BRANCH_CLASS = NGRAM_CLASSES + DRAFT_DEPTHS * DRAFT_BINS
CLASSES = FIRST_BRANCH_CLASS + (MAX_NGRAM_BRANCHES - 1) * 3 * 2  # And all again when sampling.

# The forms of a draft's candidates: which tokens of the depth before they may follow.
INDEPENDENT = 0  # Any, with the same probabilities.
LATTICE = 1  # Any, with probabilities for each.
CHAIN = 2  # Only the first candidate. The others are leaves.


def branch_class(branch: int, match: int, is_tied: bool) -> int:
    """By its rank, a match of 1, 2 or more tokens, and whether the best match is no longer."""
    return FIRST_BRANCH_CLASS + ((branch - 1) * 3 + min(match, 3) - 1) * 2 + int(is_tied)


def _ngram_priors() -> list[float]:
    priors = []
    for size in (0, *_MATCH_FLOORS):
        alone = size / (size + 3)
        priors += [alone**2, *(1 - (1 - alone) * (1 - q) for q in _SUPPORTS[1:]), alone]
    return priors


class CalibrationState(NamedTuple):
    """A request's predictions lie in four runs.

    They are lookup's `nodes` tokens; the first `shared` of those again, in classes by the draft's
    support; the draft's candidates at each depth, after the first of the depth before; and the
    first token of each of lookup's further branches.
    """

    nodes: int
    candidates: int
    form: int
    shared: int
    draft_depth: int
    first_drafted: int
    first_branch: int
    prediction_steps: Array  # [predictions]: how many tokens ahead each one lies
    match_classes: Array  # By the length of a match, the first of its classes.
    support_floors: Array
    ngram_priors: Array  # By class.
    hit_counts: Array  # [classes, 2]: hits, and expected hits
    req_hit_counts: Array  # [max_num_reqs, 2]: the same, for the draft's first depth
    predictions: Array  # [max_num_reqs, 3, predictions]: the token, class and prior
    predicted_at: Array  # [max_num_reqs]: the text's length at that time
    ngram_only_probs: Array  # [max_num_reqs, nodes]: what lookup alone would offer

    @classmethod
    def allocate(
        cls, max_num_reqs: int, nodes: int, depth: int, candidates: int, form: int
    ) -> "CalibrationState":
        """On the default device."""
        shared = min(nodes, depth)
        drafted = torch.arange(depth).repeat_interleave(candidates)
        branches = torch.zeros(MAX_NGRAM_BRANCHES - 1, dtype=torch.int64)
        steps = torch.cat([torch.arange(nodes), torch.arange(shared), drafted, branches])
        match_lens = torch.arange(MAX_MATCH + nodes)
        match_bins = torch.bucketize(match_lens, torch.tensor(_MATCH_FLOORS), right=True)
        return cls(
            nodes=nodes,
            candidates=candidates,
            form=form,
            shared=shared,
            draft_depth=depth,
            first_drafted=nodes + shared,
            first_branch=len(steps) - len(branches),
            prediction_steps=steps,
            match_classes=match_bins * (ALONE + 1),
            support_floors=torch.tensor(_SUPPORT_FLOORS),
            ngram_priors=torch.tensor(_ngram_priors()),
            hit_counts=torch.zeros(2 * CLASSES, 2, dtype=torch.int64),
            req_hit_counts=torch.zeros(max_num_reqs, 2),
            predictions=torch.zeros(max_num_reqs, 3, len(steps), dtype=torch.int64),
            predicted_at=torch.full((max_num_reqs,), NEVER, dtype=torch.int32),
            ngram_only_probs=torch.zeros(max_num_reqs, nodes),
        )

    def arguments_for(self, kernel: Any) -> dict[str, Any]:
        """The fields that a Triton kernel has parameters for. Its constants are in upper case."""
        fields = self._asdict() | {"size": len(self.prediction_steps), "count": self.candidates}
        return {name: fields[name.lower()] for name in kernel.arg_names if name.lower() in fields}

    def forget_request(self, req_idx: int) -> None:
        # Assigning a number to an element would make the host wait for a GPU.
        self.predicted_at[req_idx].fill_(NEVER)
        self.req_hit_counts[req_idx].zero_()

    def reset(self) -> None:
        self.hit_counts.zero_()
        self.req_hit_counts.zero_()
        self.predicted_at.fill_(NEVER)


def hit_ratio(calibration: CalibrationState, kind: int) -> np.float32:
    """A class's hits over its expected hits. This and `predict` are for the references."""
    hits, expected = calibration.hit_counts[kind]
    return np.float32(hits + PRIOR) / np.float32(expected + PRIOR)


def predict(
    calibration: CalibrationState,
    req_idx: int,
    index: int,
    token: int,
    kind: int,
    prior: np.float32,
) -> float:
    """Records a prediction, and returns its calibrated probability."""
    prediction = calibration.predictions[req_idx, :, index]
    prediction[0], prediction[1], prediction[2] = token, kind, int(prior * UNIT)
    return min(float(prior * hit_ratio(calibration, kind)), CEILING)


def count_followed(tokens: np.ndarray, others: np.ndarray) -> int:
    """The length of their common prefix."""
    count = 0
    while count < min(len(tokens), len(others)) and tokens[count] == others[count]:
        count += 1
    return count


@triton.jit
def load_followed(tokens, stride, others, length, BLOCK: tl.constexpr):
    """As `count_followed`, of the first `length` of each."""
    index = tl.arange(0, BLOCK)
    exists = index < length
    agrees = tl.load(tokens + index * stride, exists, 0) == tl.load(others + index, exists, 0)
    return tl.min(tl.where(agrees & exists, BLOCK, index), 0)


@triton.jit
def load_ratio(hit_counts, classes, exists, PRIOR: tl.constexpr):
    hits = tl.load(hit_counts + 2 * classes, exists, 0) + PRIOR
    expected = tl.load(hit_counts + 2 * classes + 1, exists, 0) + PRIOR
    return hits.to(tl.float32) / expected.to(tl.float32)
