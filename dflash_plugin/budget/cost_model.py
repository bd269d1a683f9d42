"""How long a pass takes on this deployment, fitted to the passes that it has run.

A shared machine's speed changes from second to second. So the fit trusts how each pass differs
from the one before it far more than how long it took. Costs are right in proportion only, and
`seconds_per_unit` turns them into seconds.
"""

from bisect import bisect_right
from collections import deque
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

# Between two of these, each row costs the same. Graphs and tiles come in such sizes.
_KNOTS = np.array(
    [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1 << 20]
)
BATCH_SIZES = np.concatenate([[0], _KNOTS])
_SPANS = np.diff(_KNOTS)
_STARTS = _KNOTS[:-1].tolist()
_DECAY = 0.999
_LEVEL_WEIGHT = 0.05  # Of a pass's own time, beside its ratio to the last one's.
_SMOOTHING = 0.05  # Of the belief that a row costs as much as the rows before it.
_RIDGE = 1e-5
_USUAL_JITTER = 0.15  # A larger surprise between neighbours is more likely a stall.
_FIRST_PASSES = 32  # All are fitted afresh after each, as a stall shows only in hindsight.
_REFIT_PASSES = 16


class StepFeatures(NamedTuple):
    requests: int
    context: float  # Thousands of cached tokens, summed over the requests.
    attended: float = 0.0  # The same, summed over the nodes.
    has_nodes: bool = False
    proposes: bool = False
    rows: int = 1  # With a graph's padding.


class _Coefficients(NamedTuple):
    """Of the pass itself, and of each of a load's fields but the last."""

    start: float = 0.0
    request: float = 0.0
    context: float = 0.0
    attended: float = 0.0
    has_nodes: float = 0.0
    proposes: float = 0.0


_NUM_COEFFICIENTS = len(_Coefficients._fields)


def _features(steps: np.ndarray) -> np.ndarray:
    rows_in_spans = np.clip(steps[:, -1:] - _KNOTS[:-1], 0, _SPANS)
    return np.hstack([np.ones((len(steps), 1)), steps[:, :-1], rows_in_spans])


def _solve_nonnegative(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Least squares, from its normal equations."""
    scales = np.sqrt(gram.diagonal()) + 1e-9
    upper = cholesky(gram / np.outer(scales, scales) + _RIDGE * np.eye(len(gram)))
    weights, _ = nnls(upper, solve_triangular(upper, moments / scales, trans="T"), maxiter=1000)
    return weights / scales


class CostModel:
    """Linear in the context. Rows may add to it in any rising shape: convex, concave or stepped."""

    def __init__(self) -> None:
        size = _NUM_COEFFICIENTS + len(_SPANS)
        self._gram = np.zeros((size, size))
        self._moments = np.zeros(size)
        self._weights = np.zeros(size)
        self._at_knots = np.zeros(len(_KNOTS))
        self._lines = [(0.0, 0.0)] * len(_SPANS)  # Each span's cost at its start, and its slope.
        self._latest: deque[tuple[StepFeatures, float]] = deque(maxlen=3)
        self._unfitted: list[tuple[float, ...]] = []  # After the last pass that was fitted.
        self.coefficients = _Coefficients()
        self.observations = 0
        self.most_rows = 0  # In any pass so far.

    def of_each(self, rows: np.ndarray) -> np.ndarray:
        return np.interp(rows, _KNOTS, self._at_knots)

    def of_rows(self, rows: int) -> float:
        """Several are needed in every step, and numpy is slow for one number."""
        if rows < 1:
            return 0.0
        span = bisect_right(_STARTS, rows) - 1
        at_start, slope = self._lines[span]
        return at_start + slope * (rows - _STARTS[span])

    def of(self, features: StepFeatures) -> float:
        coefficients = self.coefficients
        cost = coefficients.start + coefficients.request * features.requests
        cost += coefficients.context * features.context
        if features.has_nodes:
            cost += coefficients.has_nodes + coefficients.attended * features.attended
        if features.proposes:
            cost += coefficients.proposes
        return max(cost + self.of_rows(features.rows), 1e-9)

    def of_plain_steps(self, like: StepFeatures) -> np.ndarray:
        """For each of `BATCH_SIZES`, with the contexts and the padding of that step."""
        coefficients = self.coefficients
        context = like.context / max(like.requests, 1)
        padding = self.of_rows(like.rows) - self.of_rows(like.requests)
        costs = (coefficients.request + coefficients.context * context) * BATCH_SIZES
        costs[1:] += self._at_knots + (coefficients.start + padding)
        return costs

    def seconds_per_unit(self) -> float:
        """Seconds for each unit of cost, at present. A pass must have been observed."""
        return median(seconds / self.of(features) for features, seconds in self._latest)

    def observe(self, features: StepFeatures, seconds: float) -> None:
        self._latest.append((features, seconds))
        self._unfitted.append((seconds, *features))
        self.observations += 1
        is_new = self.observations <= _FIRST_PASSES or features.rows > self.most_rows
        self.most_rows = max(self.most_rows, features.rows)
        if is_new or len(self._unfitted) > _REFIT_PASSES:
            self._fit()

    def _fit(self) -> None:
        passes = np.array(self._unfitted)
        if self.observations >= _FIRST_PASSES:
            self._unfitted = self._unfitted[-1:]
        # With the right weights, each of these rows would sum to one.
        levels = _features(passes[:, 1:]) / passes[:, :1]
        changes = np.diff(levels, axis=0)
        changes /= np.hypot(1, changes @ self._weights / _USUAL_JITTER)[:, None]
        decay = 0.0
        if self.observations > _FIRST_PASSES:
            decay = _DECAY ** len(changes)
            levels = levels[1:]
        self._gram = decay * self._gram + changes.T @ changes + _LEVEL_WEIGHT * levels.T @ levels
        self._moments = decay * self._moments + _LEVEL_WEIGHT * levels.sum(0)

        bends = self._bends(shortest=passes[:, 0].min())
        self._weights = _solve_nonnegative(self._gram + _SMOOTHING * bends.T @ bends, self._moments)
        self.coefficients = _Coefficients(*self._weights[:_NUM_COEFFICIENTS].tolist())
        slopes = self._weights[_NUM_COEFFICIENTS:]
        self._at_knots[1:] = np.cumsum(slopes * _SPANS)
        self._lines = list(zip(self._at_knots[:-1].tolist(), slopes.tolist(), strict=True))

    def _bends(self, shortest: float) -> np.ndarray:
        """For each inner knot, the share of a pass that its change of slope amounts to."""
        costs = np.maximum(self.coefficients.start + self._at_knots[1:-1], shortest)
        slopes = np.eye(len(self._weights))[_NUM_COEFFICIENTS:]
        return np.diff(slopes, axis=0) * (_SPANS[:-1] / costs)[:, None]
