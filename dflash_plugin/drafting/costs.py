"""How long a step takes on this deployment, fitted to the steps that it has run.

A shared machine changes pace from one second to the next. So the fit trusts how each step differs
from the one before it far more than how long it took, and costs are right in proportion only.
"""

from collections import deque
from statistics import median
from typing import NamedTuple

import numpy as np

_KNEES = np.array([0, 3, 6, 12, 32])  # Rows beyond each of these may cost more.
_FIXED = 4  # Features before the knees.
_DECAY = 0.999
_LEVEL_WEIGHT = 0.05  # Of a step's own time, beside its ratio to the last one's.
_USUAL_JITTER = 0.15  # A larger surprise between neighbours is more likely a stall.
_FIRST_STEPS = 32  # All are fitted afresh after each, as a stall shows only in hindsight.
_REFIT_SECONDS = 0.4


class Load(NamedTuple):
    requests: int
    context: float  # Thousands of cached tokens, summed over the requests.
    attended: float  # The same, summed over the rows.
    rows: int


def _nonnegative_solution(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    solution, free = np.zeros(len(moments)), np.ones(len(moments), dtype=bool)
    while True:
        solution[free] = np.linalg.solve(gram[np.ix_(free, free)], moments[free])
        if solution.min() >= 0:
            return solution
        worst = (solution * np.sqrt(gram.diagonal())).argmin()
        solution[worst], free[worst] = 0, False


def _beyond_knees(rows: np.ndarray) -> np.ndarray:
    return np.maximum(rows[:, None] - _KNEES, 0)


class StepCosts:
    """Costs are linear in the context, and convex and piecewise linear in the rows."""

    def __init__(self) -> None:
        size = _FIXED + len(_KNEES)
        self._gram, self._moments = np.zeros((size, size)), np.zeros(size)
        self._weights = np.zeros(size)
        self._per_step = self._per_request = self._per_context = self.per_attended = 0.0
        self._by_rows = np.zeros(0)
        self._latest: deque[tuple[Load, float]] = deque(maxlen=3)
        self._unfitted: list[tuple[float, ...]] = []  # After the last step that was fitted.
        self._unfitted_seconds = 0.0
        self.observations = 0

    def _of_rows(self, most: int) -> np.ndarray:
        if most >= len(self._by_rows):
            self._by_rows = _beyond_knees(np.arange(2 * most + 64)) @ self._weights[_FIXED:]
        return self._by_rows

    def of(self, load: Load) -> float:
        cost = self._per_step + self._per_request * load.requests
        cost += self._per_context * load.context + self.per_attended * load.attended
        return max(cost + self._of_rows(load.rows).item(load.rows), 1e-6)

    def of_more_rows(self, rows: int, most: int) -> np.ndarray:
        """What 0 to `most` more rows add to a step of `rows`, their attention aside."""
        by_rows = self._of_rows(rows + most)
        return by_rows[rows : rows + most + 1] - by_rows[rows]

    def of_seconds(self, seconds: float) -> float:
        """At the machine's present pace. A step must have been observed."""
        paces = [took / self.of(load) for load, took in self._latest]
        return seconds / median(paces)

    def observe(self, load: Load, seconds: float) -> None:
        self._latest.append((load, seconds))
        self._unfitted.append((seconds, 1, *load))
        self._unfitted_seconds += seconds
        self.observations += 1
        if self.observations <= _FIRST_STEPS or self._unfitted_seconds > _REFIT_SECONDS:
            self._fit()

    def _fit(self) -> None:
        steps = np.array(self._unfitted)
        is_early = self.observations <= _FIRST_STEPS
        if self.observations >= _FIRST_STEPS:
            self._unfitted, self._unfitted_seconds = self._unfitted[-1:], 0.0
        # With the right weights, each of these rows would sum to one.
        levels = np.hstack([steps[:, 1:-1], _beyond_knees(steps[:, -1])]) / steps[:, :1]
        changes = np.diff(levels, axis=0)
        changes /= np.hypot(1, changes @ self._weights / _USUAL_JITTER)[:, None]
        levels, decay = (levels, 0) if is_early else (levels[1:], _DECAY ** len(changes))
        self._gram = decay * self._gram + changes.T @ changes + _LEVEL_WEIGHT * levels.T @ levels
        self._moments = decay * self._moments + _LEVEL_WEIGHT * levels.sum(0)
        ridge = 1e-4 * self._gram.diagonal() + 1e-9
        self._weights = _nonnegative_solution(self._gram + np.diag(ridge), self._moments)
        fixed = self._weights[:_FIXED].tolist()
        self._per_step, self._per_request, self._per_context, self.per_attended = fixed
        self._by_rows = self._by_rows[:0]
