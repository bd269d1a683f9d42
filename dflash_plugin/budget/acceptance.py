"""What each request's next proposal is expected to be worth, where it cannot be read in time."""

from typing import NamedTuple

import numpy as np

_WEIGHT = 0.2  # Of the newest proposal in a request's mean, one step after the last.
_MOST_WEIGHT = 0.8  # After many steps with no proposal.
_USUAL_WEIGHT = 0.05  # Of a batch in the mean with which a new request starts.


class Proposals(NamedTuple):
    """The device's buffers, or a copy of them. Both are [max_num_reqs, nodes]."""

    probs: np.ndarray  # Of each node's path, descending.
    ngram_probs: np.ndarray  # Of each token that lookup found, given those before it.

    def looked_up(self, req_idx: np.ndarray) -> np.ndarray:
        """`probs`, had lookup proposed alone."""
        return self.ngram_probs[req_idx].cumprod(1)


class AcceptanceEMA:
    """Each request's moving average of path probabilities, from the draft or from lookup."""

    def __init__(self, max_num_reqs: int, nodes: int) -> None:
        self._usual = 0.7 / np.arange(1, nodes + 1)  # Until a proposal has been seen.
        self._means = np.zeros((max_num_reqs, nodes))
        self._added_at = np.zeros(max_num_reqs, dtype=np.int64)
        self._seen_at = np.zeros(max_num_reqs, dtype=np.int64)
        self._usual_seen_at = -np.inf

    def add_request(self, req_idx: int, step: int) -> None:
        self._means[req_idx] = self._usual
        self._added_at[req_idx] = step
        self._seen_at[req_idx] = step - 1

    def expect(self, req_idx: np.ndarray) -> np.ndarray:
        return self._means[req_idx]

    def learn(self, step: int, req_idx: np.ndarray, probs: np.ndarray) -> None:
        """From the proposals that `step` made. An older mean counts for less."""
        is_current = self._added_at[req_idx] <= step  # Or another request has the row by now.
        req_idx = req_idx[is_current]
        probs = probs[is_current]
        if not len(req_idx):
            return
        weights = np.minimum(_WEIGHT * (step - self._seen_at[req_idx]), _MOST_WEIGHT)
        self._means[req_idx] += weights[:, None] * (probs - self._means[req_idx])
        self._seen_at[req_idx] = step
        weight = min(_USUAL_WEIGHT * (step - self._usual_seen_at), _MOST_WEIGHT)
        self._usual += weight * (probs.mean(0) - self._usual)
        self._usual_seen_at = step
