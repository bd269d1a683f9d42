"""When the draft pass rests: for a whole batch, or for one request in it.

A pass is judged by its payoff: what it gains beyond its cost, as a share of that cost. A payoff of
0 breaks even, and one of -1 gains nothing. Only a pass shows that, so every rest ends in a retry.
"""

import numpy as np

_CLEAR_LOSS = -0.15  # A rest on every dip of a noisy mean would lose more than it saved.
_WORTH_RETURNING = 0.1  # And a return on every lucky retry would too.
_CLEAR_GAIN = 0.5
_MOST_PAYOFF = 2.0  # A higher mean would be slow to notice that the draft has stopped paying.
_JUDGE_EVERY = 4  # Steps, while the gain is clear.
_RETRY_SHARE = 0.003  # Of the time, spent on passes that are not expected to pay.
_LEAST_RETRY_LOSS = 0.3  # Near break-even, neither choice gains enough to hurry.
_LONGEST_REST = 400
_WAIT_FOR_VERDICT = 3  # Steps after a retry, as a GPU's proposals arrive late.
_MEMORY = 32  # Requests' steps in the mean payoff.
_FIRST_MEMORY = 8  # Also after a return.
_MEMORY_AFTER_REST = 3  # The mean is stale by then.

_OWN_LOSS = -0.3  # One request's payoff is noisier, and its share of the cost less sure.
_OWN_TRIAL = 8  # Passes that are judged.
_OWN_RETRIAL = 2  # The same, after a rest.
_OWN_REST = 96


class BatchRests:
    """For batches of about one size."""

    def __init__(self) -> None:
        self._payoff = _CLEAR_GAIN
        self._judged = _FIRST_MEMORY
        self._is_resting = False
        self._passes = 0
        self._rest = 0

    def wants_draft(self) -> bool:
        """Call once in each step."""
        self._rest -= 1
        if self._rest >= 0:
            return False
        if self._is_resting:
            self._rest = _WAIT_FOR_VERDICT
        return True

    def is_due(self) -> bool:
        """Call once for each pass that could be judged."""
        self._passes += 1
        return self._payoff <= _CLEAR_GAIN or self._passes % _JUDGE_EVERY == 0

    def judge(self, payoff: float, requests: int, retry_cost: float) -> None:
        """`retry_cost` is that of a pass for the whole batch, as a share of a step without one."""
        memory = _MEMORY_AFTER_REST if self._is_resting else min(self._judged, _MEMORY)
        self._payoff += requests / (requests + memory) * (payoff - self._payoff)
        self._payoff = min(self._payoff, _MOST_PAYOFF)
        self._judged += requests
        self._is_resting = self._payoff < (_WORTH_RETURNING if self._is_resting else _CLEAR_LOSS)
        self._rest = 0
        if self._is_resting:
            loss = retry_cost * max(-self._payoff, _LEAST_RETRY_LOSS)
            self._rest = min(int(loss / _RETRY_SHARE), _LONGEST_REST)
            self._judged = _FIRST_MEMORY


class RequestRests:
    def __init__(self, max_num_reqs: int) -> None:
        self._surplus = np.zeros(max_num_reqs)  # Tokens beyond what would be a clear loss.
        self._judged = np.zeros(max_num_reqs, dtype=np.int64)
        self._returns_at = np.zeros(max_num_reqs, dtype=np.int64)

    def add_request(self, req_idx: int) -> None:
        self._surplus[req_idx] = 0
        self._judged[req_idx] = 0
        self._returns_at[req_idx] = 0

    def are_resting(self, step: int, req_idx: np.ndarray) -> np.ndarray:
        return self._returns_at[req_idx] > step

    def judge(self, step: int, req_idx: np.ndarray, gains: np.ndarray, costs: np.ndarray) -> None:
        """Both are in tokens: what the pass added for each request, and what it cost the batch."""
        surplus = self._surplus[req_idx] * (1 - 1 / _OWN_TRIAL) + gains - (1 + _OWN_LOSS) * costs
        judged = self._judged[req_idx] + 1
        leaves = (surplus < 0) & (judged >= _OWN_TRIAL)
        self._surplus[req_idx] = np.where(leaves, 0, surplus)
        self._judged[req_idx] = np.where(leaves, _OWN_TRIAL - _OWN_RETRIAL, judged)
        self._returns_at[req_idx[leaves]] = step + _OWN_REST
