"""How long a step takes on this deployment, fitted to the steps that it has run."""

from typing import NamedTuple

import numpy as np

_KNEES = np.array([0, 3, 6, 12, 32])  # Rows beyond each of these may cost more.
_FIXED = 4  # Features before the knees.
_DECAY = 0.998
_REFIT_EVERY = 8


class Load(NamedTuple):
    requests: int
    rows: int
    context: float  # Thousands of cached tokens, summed over the requests.
    attended: float  # The same, summed over the rows.

    def features(self) -> np.ndarray:
        fixed = (1, self.requests, self.context, self.attended)
        return np.concatenate([fixed, np.maximum(self.rows - _KNEES, 0)])


def _nonnegative_solution(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    solution, free = np.zeros(len(moments)), np.ones(len(moments), dtype=bool)
    while True:
        solution[free] = np.linalg.solve(gram[np.ix_(free, free)], moments[free])
        if solution.min() >= 0:
            return solution
        worst = (solution * np.sqrt(gram.diagonal())).argmin()
        solution[worst], free[worst] = 0, False


class StepCosts:
    """Seconds are linear in the context, and convex and piecewise linear in the rows."""

    def __init__(self) -> None:
        size = _FIXED + len(_KNEES)
        self._gram, self._moments = np.zeros((size, size)), np.zeros(size)
        self._weights = np.zeros(size)
        self.observations = 0

    @property
    def per_attended(self) -> float:
        return self._weights[_FIXED - 1]

    def of(self, load: Load) -> float:
        return float(load.features() @ self._weights)

    def of_more_rows(self, rows: int, most: int) -> np.ndarray:
        """What 0 to `most` more rows add to a step of `rows`, their attention aside."""
        totals = np.arange(rows, rows + most + 1)[:, None]
        seconds = np.maximum(totals - _KNEES, 0) @ self._weights[_FIXED:]
        return seconds - seconds[0]

    def observe(self, load: Load, seconds: float) -> None:
        features = load.features()
        if self.observations >= 2 * _REFIT_EVERY and features @ self._weights > 0:
            seconds = min(seconds, 1.5 * (features @ self._weights))  # Stalls are not costs.
        relative = features / seconds
        self._gram = _DECAY * self._gram + np.outer(relative, relative)
        self._moments = _DECAY * self._moments + relative
        self.observations += 1
        if self.observations < 4 * _REFIT_EVERY or self.observations % _REFIT_EVERY == 0:
            ridge = 1e-4 * self._gram.diagonal() + 1e-9
            self._weights = _nonnegative_solution(self._gram + np.diag(ridge), self._moments)
