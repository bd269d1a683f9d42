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

from dflash_kernels.matches.branches import MATCH_FLOORS, NUM_SOURCES, UNIT
from dflash_kernels.op import Array

NEVER = 1 << 30  # A length that no text reaches.
PRIOR = 3 * UNIT  # Hits, all of them expected, that every class starts with.
MAX_COUNT = 2048 * UNIT  # A class's counts are halved on passing this.
CEILING = 0.985
REQ_DECAY = 0.98  # Of a request's own counts, at each step.

# Lookup's tokens have a class for each source, length of match, and support from the draft.
_SUPPORT_FLOORS = (1e-9, 0.03, 0.15, 0.5)  # Of the draft's probability for lookup's token.
_SUPPORTS = (0.0, 0.01, 0.08, 0.3, 0.75)
ALONE = len(_SUPPORTS)  # The draft has no say.
LENGTH_BINS = len(MATCH_FLOORS)
NGRAM_CLASSES = NUM_SOURCES * LENGTH_BINS * (ALONE + 1)
DRAFT_BINS = 12
DRAFT_DEPTHS = 8  # Each has bins of its own. Deeper candidates share the last one's.
CLASSES = NGRAM_CLASSES + DRAFT_DEPTHS * DRAFT_BINS  # And all again when sampling.

# The forms of a draft's candidates: which tokens of the depth before they may follow.
INDEPENDENT = 0  # Any, with the same probabilities.
LATTICE = 1  # Any, with probabilities for each.
CHAIN = 2  # Only the first candidate. The others are leaves.


class CalibrationState(NamedTuple):
    """A request's predictions lie in three runs.

    They are the `nodes` tokens of each of lookup's branches; the first `shared` of each again, in
    classes by the draft's support; and the draft's candidates at each depth, after the first of
    the depth before.
    """

    nodes: int
    num_branches: int
    candidates: int
    form: int
    shared: int
    draft_depth: int
    first_drafted: int
    prediction_steps: Array  # [predictions]: how many tokens ahead each one lies
    prediction_branches: Array  # [predictions]: `num_branches` for the draft's
    support_floors: Array
    supports: Array  # In UNITs: the draft's usual probability, above each floor.
    hit_counts: Array  # [classes, 2]: hits, and expected hits
    req_hit_counts: Array  # [max_num_reqs, 2]: the same, for the draft's first depth
    predictions: Array  # [max_num_reqs, 3, predictions]: the token, class and prior
    predicted_at: Array  # [max_num_reqs]: the text's length at that time
    ngram_only_probs: Array  # [max_num_reqs, nodes]: of lookup's first branch, with no draft

    @classmethod
    def allocate(
        cls, max_num_reqs: int, nodes: int, branches: int, depth: int, candidates: int, form: int
    ) -> "CalibrationState":
        """On the default device."""
        shared = min(nodes, depth)
        looked_up = [
            (step, branch)
            for length in (nodes, shared)
            for branch in range(branches)
            for step in range(length)
        ]
        drafted = [(step, branches) for step in range(depth) for _ in range(candidates)]
        steps, owners = map(torch.tensor, zip(*looked_up, *drafted, strict=True))
        return cls(
            nodes=nodes,
            num_branches=branches,
            candidates=candidates,
            form=form,
            shared=shared,
            draft_depth=depth,
            first_drafted=len(looked_up),
            prediction_steps=steps,
            prediction_branches=owners,
            support_floors=torch.tensor(_SUPPORT_FLOORS),
            supports=torch.tensor([round(support * UNIT) for support in _SUPPORTS]),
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
    prior: int,
) -> float:
    """Records a prediction, whose prior is in UNITs, and returns its calibrated probability."""
    prediction = calibration.predictions[req_idx, :, index]
    prediction[0], prediction[1], prediction[2] = token, kind, prior
    return min(float(np.float32(prior / UNIT) * hit_ratio(calibration, kind)), CEILING)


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
