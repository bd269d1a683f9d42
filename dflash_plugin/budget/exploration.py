"""Steps at another draft length than the best, without which a wrong cost would stay wrong."""

import numpy as np

_FIRST_STRIDES = (1, 0, 2, 0, 3, 1)  # The first choices at a size of batch.
_SHARE = 0.003  # Of the time, lost to such steps.
_SHORTEST_WAIT = 12
_LONGEST_WAIT = 256


class Explorer:
    """For batches of about one size."""

    def __init__(self) -> None:
        self._made = 0
        self._wait = 0

    def choose(self, rates: np.ndarray, stride: int) -> int:
        """The choice with the best rate, or now and then another. Call for timed steps only."""
        best, longest = int(rates.argmax()), len(rates) - 1
        self._wait -= 1
        if self._wait > 0 or longest == 0:
            return best
        self._made += 1
        if self._made <= len(_FIRST_STRIDES):
            return min(_FIRST_STRIDES[self._made - 1] * stride, longest)

        if best == 0 or (best < longest and self._made % 2 == 0):
            explored = min(best + stride, longest)
        else:
            explored = max(best - stride, 0)
        loss = rates[best] / rates[explored] - 1
        self._wait = int(np.clip(loss / _SHARE, _SHORTEST_WAIT, _LONGEST_WAIT))
        return explored
