"""Chooses the nodes that pay for their rows, and whether the draft pass pays for itself.

Each step maximises its own expected tokens per second. A price for time taken from recent steps
would be wrong: a token that is not won now must be won next, at this passage's rate. Prompts in
the step are left out of its time, as they cost the same whatever is verified beside them.
"""

from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from dflash_plugin.drafting.costs import Load, StepCosts

_FIRST_ROWS = (0, 4, 12, 0, 8, 2)  # Extra rows in the first steps at a load, to measure them.
_PROBE_EVERY, _PROBE_ROWS = 24, 3
_RETRY_SHARE = 0.003  # Of the time, spent on draft passes that are not expected to pay.
_LONGEST_REST = 512
_CLEAR_LOSS = -0.03  # A rest on every dip of a noisy mean would lose more than it saved.
_CLEAR_GAIN, _JUDGE_EVERY = 0.1, 4  # A draft that gains this much is judged less often.
_MEMORY = 32  # Requests' steps in the mean gain.
_LEAST_CHANCE = 0.01  # No row is so cheap that less would pay, whatever noise suggests.


class _DraftRecord:
    """What the draft pass has cost and gained, for batches of about one size."""

    def __init__(self) -> None:
        self.steps = self.rest = 0
        self.gain = _CLEAR_GAIN  # A running mean, as a share of a step's time.
        self._judged = _MEMORY // 4
        self._costs: deque[float] = deque(maxlen=4)  # For each request.
        self.cost = 0.0

    def note_cost(self, cost: float) -> bool:
        """Whether it is known yet. A first run or a stall says little, so the least counts."""
        self._costs.append(cost)
        self.cost = min(self._costs) * (len(self._costs) > 1)
        return len(self._costs) > 1

    def note_gain(self, gain: float, requests: int) -> None:
        memory = 3 if self.gain < _CLEAR_LOSS else min(self._judged, _MEMORY)  # A rest stales it.
        self.gain += requests / (requests + memory) * (gain - self.gain)
        self._judged += requests
        self.rest = min(int(-self.gain / _RETRY_SHARE), _LONGEST_REST) * (self.gain < _CLEAR_LOSS)


class Budget:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self._records: dict[int, _DraftRecord] = defaultdict(_DraftRecord)

    def wants_draft(self, requests: int) -> bool:
        """Call once in each step, with the size of its batch."""
        record = self._records[requests.bit_length()]
        record.rest -= 1
        return record.rest < 0

    def widths(
        self,
        probs: np.ndarray,  # [requests, nodes]: path probabilities, descending
        contexts: np.ndarray,  # [requests], in thousands of tokens
        rows: int,  # In the step with no nodes in it, prompts included.
        draft_seconds: float,  # What the draft pass behind `probs` took; 0 if there was none.
        probs_without_draft: Callable[[], np.ndarray],
    ) -> np.ndarray:
        """The nodes to verify for each request."""
        requests, context = len(probs), float(contexts.sum())
        record = self._records[requests.bit_length()]
        record.steps += 1
        owners, tokens, extra = self._ranked(probs, contexts, rows)
        is_due = record.gain <= _CLEAR_GAIN or record.steps % _JUDGE_EVERY == 0
        judges = draft_seconds > 0 and is_due and self.costs.observations > 0
        judges = judges and record.note_cost(self.costs.of_seconds(draft_seconds) / requests)
        base = self.costs.of(Load(requests, context, context, requests))
        rates = tokens / (extra + (base + record.cost * requests * (draft_seconds > 0)))
        count = int(rates.argmax())
        if judges:
            _, tokens, extra = self._ranked(probs_without_draft(), contexts, rows)
            record.note_gain(float(rates[count] / (tokens / (extra + base)).max()) - 1, requests)
        probe, phase = divmod(record.steps, _PROBE_EVERY)
        probe_rows = max(_PROBE_ROWS, requests // 8)
        if judges and record.rest:  # There may be no other nodes to measure until the next retry.
            count = max(count, probe_rows)
        elif record.steps <= len(_FIRST_ROWS):
            count = _FIRST_ROWS[record.steps - 1]
        elif phase == 0:  # More and fewer in turn, or a wrong cost would stay wrong.
            count = max(count + probe_rows * (-1) ** probe, 0)
        return np.bincount(owners[:count], minlength=requests)

    def _ranked(
        self, probs: np.ndarray, contexts: np.ndarray, rows: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each node's request, best value first; then the tokens and added cost of the first n."""
        owners, nodes = (probs >= _LEAST_CHANCE).nonzero()
        chances = probs[owners, nodes]
        extra = self.costs.of_more_rows(rows, len(owners))
        attention = self.costs.per_attended * contexts[owners]
        if len(probs) > 1:
            per_row = extra[-1] / max(len(owners), 1) + 1e-9
            order = np.argsort(-chances / (per_row + attention), kind="stable")
            owners, chances, attention = owners[order], chances[order], attention[order]
        extra[1:] += attention.cumsum()
        return owners, np.concatenate([[len(probs)], chances]).cumsum(), extra
