"""When lookup goes on without the draft pass: for a whole batch, or for one request in it.

A pass is rated by its payoff: what it gains beyond its cost, as a share of that cost. A payoff of
0 breaks even, and -1 gains nothing. Only a pass shows that, so a skipped draft is retried later.
"""

import numpy as np

_CLEAR_LOSS = -0.15  # Skipping on every dip of a noisy mean would lose more than it saved.
_WORTH_RETURNING = 0.1  # And a return on every lucky retry would too.
_CLEAR_GAIN = 0.5
_MOST_PAYOFF = 2.0  # A higher mean would be slow to notice that the draft has stopped paying.
_EVALUATE_EVERY = 4  # Steps, while the gain is clear.
_RETRY_SHARE = 0.003  # Of the time, spent on passes that are not expected to pay.
_LEAST_RETRY_LOSS = 0.3  # Near break-even, neither choice gains enough to hurry.
_MAX_SKIPPED_STEPS = 400
_WAIT_AFTER_RETRY = 3  # Steps after a retry, as a GPU's proposals arrive late.
_MEMORY = 32  # Requests' steps in the mean payoff.
_FIRST_MEMORY = 8  # Also after a return.
_MEMORY_AFTER_SKIP = 3  # The mean is stale by then.

_REQUEST_LOSS = -0.3  # One request's payoff is noisier, and its share of the cost less sure.
_REQUEST_SAMPLES = 8  # Passes that are rated before a request may be skipped.
_REQUEST_RETRY_SAMPLES = 2  # The same, after it has been skipped.
_REQUEST_SKIPPED_STEPS = 96


class BatchSkipPolicy:
    """For batches of about one size."""

    def __init__(self) -> None:
        self._payoff = _CLEAR_GAIN
        self._num_samples = _FIRST_MEMORY
        self._skips_draft = False
        self._passes = 0
        self._steps_to_skip = 0

    @property
    def is_skipping(self) -> bool:
        """Whether any pass is only a retry."""
        return self._skips_draft

    def wants_draft(self, proposes: bool) -> bool:
        """Call once in each step. A retry that is due waits for one that proposes."""
        self._steps_to_skip -= 1
        if self._steps_to_skip >= 0 or not proposes:
            return False
        if self._skips_draft:
            self._steps_to_skip = _WAIT_AFTER_RETRY
        return True

    def is_due(self) -> bool:
        """Call once for each pass that could be rated."""
        self._passes += 1
        return self._payoff <= _CLEAR_GAIN or self._passes % _EVALUATE_EVERY == 0

    def update(self, payoff: float, requests: int, retry_cost: float) -> None:
        """`retry_cost` is that of a pass for the whole batch, as a share of a step without one."""
        memory = _MEMORY_AFTER_SKIP if self._skips_draft else min(self._num_samples, _MEMORY)
        self._payoff += requests / (requests + memory) * (payoff - self._payoff)
        self._payoff = min(self._payoff, _MOST_PAYOFF)
        self._num_samples += requests
        self._skips_draft = self._payoff < (_WORTH_RETURNING if self._skips_draft else _CLEAR_LOSS)
        self._steps_to_skip = 0
        if self._skips_draft:
            loss = retry_cost * max(-self._payoff, _LEAST_RETRY_LOSS)
            self._steps_to_skip = min(int(loss / _RETRY_SHARE), _MAX_SKIPPED_STEPS)
            self._num_samples = _FIRST_MEMORY


class RequestSkipPolicy:
    def __init__(self, max_num_reqs: int) -> None:
        self._surplus = np.zeros(max_num_reqs)  # Tokens beyond what would be a clear loss.
        self._num_samples = np.zeros(max_num_reqs, dtype=np.int64)
        self._returns_at = np.zeros(max_num_reqs, dtype=np.int64)

    def add_request(self, req_idx: int) -> None:
        self._surplus[req_idx] = 0
        self._num_samples[req_idx] = 0
        self._returns_at[req_idx] = 0

    def skips_draft(self, step: int, req_idx: np.ndarray) -> np.ndarray:
        return self._returns_at[req_idx] > step

    def update(self, step: int, req_idx: np.ndarray, gains: np.ndarray, costs: np.ndarray) -> None:
        """Both are in tokens: what the pass added for each request, and what it cost the batch."""
        earlier = self._surplus[req_idx] * (1 - 1 / _REQUEST_SAMPLES)
        surplus = earlier + gains - (1 + _REQUEST_LOSS) * costs
        num_samples = self._num_samples[req_idx] + 1
        leaves = (surplus < 0) & (num_samples >= _REQUEST_SAMPLES)
        self._surplus[req_idx] = np.where(leaves, 0, surplus)
        self._num_samples[req_idx] = np.where(
            leaves, _REQUEST_SAMPLES - _REQUEST_RETRY_SAMPLES, num_samples
        )
        self._returns_at[req_idx[leaves]] = step + _REQUEST_SKIPPED_STEPS
