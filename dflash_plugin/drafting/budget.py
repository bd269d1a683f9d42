"""Chooses the nodes that pay for their rows, and whether the draft pass pays for itself.

Each step maximises its own expected tokens per second. A price for time taken from recent steps
would be wrong: a token that is not won now must be won next, at this passage's rate.
"""

from collections import deque

import numpy as np

from dflash_plugin.drafting.costs import Load, StepCosts

_FIRST_ROWS = (0, 4, 12, 0, 8, 2)  # Extra rows in the first steps at a load, to measure them.
_PROBE_EVERY, _PROBE_ROWS = 24, 3
_RETRY_SHARE = 0.004  # Of the time, spent on draft passes that are not expected to pay.
_LONGEST_REST = 512
_CLEAR_LOSS = -0.03  # A rest on every dip of a noisy mean would lose more than it saved.
_LEAST_CHANCE = 0.01  # No row is so cheap that less would pay, whatever noise suggests.


class Budget:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self._steps: dict[int, int] = {}  # By octave of the number of requests.
        self._draft_times: dict[int, deque[float]] = {}
        self._octave = 0
        self._draft_gain = 0.0  # A running mean, as a share of a step's time.
        self._rest = 0

    @property
    def wants_draft(self) -> bool:
        return self._rest <= 0

    def widths(
        self,
        probs: np.ndarray,  # [requests, nodes]: path probabilities, descending
        contexts: np.ndarray,  # [requests], in thousands of tokens
        load: Load,  # The step with no nodes in it.
        draft_seconds: float,  # What the draft pass behind `probs` took; 0 if there was none.
        probs_without_draft: np.ndarray,
    ) -> np.ndarray:
        """The nodes to verify for each request."""
        if (octave := len(probs).bit_length()) != self._octave:
            self._rest = 0 if octave < self._octave else self._rest
            self._octave, self._draft_gain = octave, 0.2
        step = self._steps[octave] = self._steps.get(octave, 0) + 1
        self._rest -= 1
        if draft_seconds:  # The least of the last few, as a first run or a stall says little.
            recent = self._draft_times.setdefault(octave, deque(maxlen=4))
            recent.append(draft_seconds / len(probs))
            draft_seconds = min(recent) * len(probs) * (len(recent) > 1)
        owners, gains, extra = self._ranked(probs, contexts, load)
        if step <= len(_FIRST_ROWS) and self.costs.observations < 64:
            return np.bincount(owners[: _FIRST_ROWS[step - 1]], minlength=len(probs))

        base = max(self.costs.of(load), 1e-6)
        tokens, seconds = len(probs) + gains, base + draft_seconds + extra
        count = int((tokens / seconds).argmax())
        if draft_seconds and load.requests == len(probs):  # A prompt would hide the draft's time.
            _, gains, extra = self._ranked(probs_without_draft, contexts, load)
            time_without = tokens[count] / ((len(probs) + gains) / (base + extra)).max()
            self._judge_draft(time_without / seconds[count] - 1, len(probs))
        if step % _PROBE_EVERY == 0:  # More and fewer in turn, or a wrong cost would stay wrong.
            count = max(count + _PROBE_ROWS * (-1) ** (step // _PROBE_EVERY), 0)
        return np.bincount(owners[:count], minlength=len(probs))

    def _ranked(
        self, probs: np.ndarray, contexts: np.ndarray, load: Load
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each node's request, best value first; then the tokens and seconds of the first n."""
        owners, nodes = (probs >= _LEAST_CHANCE).nonzero()
        chances = probs[owners, nodes]
        by_rows = self.costs.of_more_rows(load.rows, len(owners))
        attention = self.costs.per_attended * contexts[owners]
        if len(probs) > 1:
            per_row = by_rows[-1] / max(len(owners), 1) + 1e-9
            order = np.argsort(-chances / (per_row + attention), kind="stable")
            owners, chances, attention = owners[order], chances[order], attention[order]
        gains = np.zeros(len(owners) + 1)
        gains[1:] = chances.cumsum()
        by_rows[1:] += attention.cumsum()
        return owners, gains, by_rows

    def _judge_draft(self, gain: float, requests: int) -> None:
        # After a rest, the old mean is stale.
        weight = requests / (requests + (3 if self._draft_gain < _CLEAR_LOSS else 32))
        self._draft_gain += weight * (gain - self._draft_gain)
        if self._draft_gain < _CLEAR_LOSS:
            self._rest = min(int(-self._draft_gain / _RETRY_SHARE), _LONGEST_REST)
