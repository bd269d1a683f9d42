"""Whether batches of about one size speculate at all, or are decoded plainly.

A speculative step is rated by its payoff: the time that it saves, in plain steps. Speculation goes
on while the payoffs' sum is positive, so it never loses more than it has gained. Only running the
other way shows what that costs, so a probe of a few steps does so now and then.
"""

import numpy as np

# Are not timed, as the host is still at work on the longer outputs of the steps before them.
SETTLING_STEPS = 3
_FIRST_PLAIN_STEPS = 4  # Are timed before the first probe.
_FIRST_PROBE_STEPS = 8
_LEAST_TIMED_STEPS = 4  # With proposals. Until then, a payoff is a guess.
_PROBE_STEPS = 2  # That propose, amid plain decoding.
_PLAIN_PROBE_STEPS = 1 + SETTLING_STEPS + 4  # That do not. The first still verifies.
_PROBE_SHARE = 0.004  # Of the time, lost to probes.
_SHORTEST_WAIT = 32
# A batch changes more slowly than one request, and its way in and out of a probe costs more.
_WAIT_PER_REQUEST, _LARGE_BATCH = 8, 32
_LONGEST_WAIT = 4096
# It loses at most this many steps once it has stopped paying. A batch's payoffs vary less.
_MOST_CREDIT, _MOST_CREDIT_OF_A_BATCH = 8.0, 0.5
_PAYOFF_WEIGHT = 0.05
_MARGIN = 0.04  # By which a batch must beat plain decoding, as its gain is measured roughly.


def load_of(num_reqs: int) -> int:
    """Batches of 1, 2, 3 to 4, 5 to 8 requests and so on are one load each."""
    return max(num_reqs - 1, 0).bit_length()


class PlainDecodingPolicy:
    """For one load. It starts with plain decoding."""

    def __init__(self) -> None:
        self.num_plain_timings = 0
        self._num_other_timings = 0
        self._credit = 0.0  # The sum of the payoffs since the last probe of speculation began.
        self._payoff = 0.0  # Their moving mean.
        self._num_payoffs = 0
        self._steps_to_probe = 0
        self._wait = _SHORTEST_WAIT
        self._probe_steps = 0  # That are left.
        self._probe_proposes = True

    @property
    def has_started(self) -> bool:
        return self.num_plain_timings >= _FIRST_PLAIN_STEPS

    @property
    def wants_proposals(self) -> bool:
        return self._probe_proposes if self._probe_steps else self._credit > 0

    def count_plain_steps_left(self) -> int:
        """Before the step that begins the next probe."""
        if self.wants_proposals or self._probe_steps or not self.has_started:
            return 0
        return max(self._steps_to_probe - 1, 0)

    def count_step(self) -> None:
        if self._probe_steps:
            self._probe_steps -= 1
            return
        self._steps_to_probe -= 1
        if self._steps_to_probe > 0 or not self.has_started:
            return
        self._probe_proposes = self._credit <= 0
        if self._probe_proposes:
            is_first = self._num_other_timings < _LEAST_TIMED_STEPS
            self._probe_steps = _FIRST_PROBE_STEPS if is_first else _PROBE_STEPS
            self._credit, self._num_payoffs = 0.0, 0
        else:
            payoff = max(self._payoff, 0.0)
            loss = _PLAIN_PROBE_STEPS * payoff / (1 + payoff)
            self._wait = min(8 * self._wait, _wait_after(loss))
            self._probe_steps = _PLAIN_PROBE_STEPS
        self._steps_to_probe = self._wait

    def count_timing(self, is_plain: bool) -> None:
        self.num_plain_timings += is_plain
        self._num_other_timings += not is_plain

    def update(self, payoff: float, requests: int) -> None:
        if self._num_other_timings < _LEAST_TIMED_STEPS or not self.has_started:
            return
        was_paying = self._credit > 0
        most = max(_MOST_CREDIT / requests, _MOST_CREDIT_OF_A_BATCH)
        self._credit = min(self._credit + payoff, most)
        self._num_payoffs += 1
        self._payoff += max(1 / self._num_payoffs, _PAYOFF_WEIGHT) * (payoff - self._payoff)
        if self._credit <= 0:
            least = _WAIT_PER_REQUEST * min(requests, _LARGE_BATCH)
            self._wait = max(_wait_after(-_PROBE_STEPS * self._payoff), least)
            self._steps_to_probe = self._wait
        elif not was_paying:
            # The estimate of the speed-up needs plain steps.
            is_known = self.num_plain_timings > 4 * _FIRST_PLAIN_STEPS
            self._steps_to_probe = self._wait = _SHORTEST_WAIT * (16 if is_known else 2)


class RequestRates:
    """Each request's mean tokens in a speculative step."""

    def __init__(self, max_num_reqs: int) -> None:
        self._means = np.zeros(max_num_reqs)
        self._num_samples = np.zeros(max_num_reqs)

    def add_request(self, req_idx: int) -> None:
        self._num_samples[req_idx] = 0

    def update(self, req_idx: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Returns each one's rate, as a share of the batch's mean."""
        num_samples = self._num_samples[req_idx]
        means = np.where(num_samples > 0, self._means[req_idx], tokens.mean())
        means += np.maximum(1 / (num_samples + 1.5), _PAYOFF_WEIGHT) * (tokens - means)
        self._means[req_idx], self._num_samples[req_idx] = means, num_samples + 1
        return means / means.mean()


def payoff_of(tokens: float, rates: np.ndarray, cost: float, fixed_share: float) -> float:
    """For a step of `cost` plain steps, in which a request gets `tokens` times its rate.

    A batch lasts until its slow requests end. So the `fixed_share` of a plain step, which no
    request adds, is saved at the rates' harmonic mean; and a request that is slowed counts twice.
    """
    if len(rates) == 1:
        return float(tokens - cost)
    saved = tokens * (1 - fixed_share * (1 - 1 / (1 / rates).mean()))
    slowed = np.maximum(cost - tokens * rates, 0).mean() - max(cost - tokens, 0)
    return float(saved - slowed - cost * (1 + _MARGIN * (1 - 1 / len(rates))))


def _wait_after(loss: float) -> int:
    return min(max(int(loss / _PROBE_SHARE), _SHORTEST_WAIT), _LONGEST_WAIT)
