"""How long plain decoding would have taken for the tokens that the requests have got.

A token costs its share of a plain step. Speculation moves some requests ahead, so that the last
ones end in a small batch, where plain decoding would have kept them all together. So a request
that has ended still shares the steps of those that are behind it, until another takes its place.
"""

from __future__ import annotations

from operator import add
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from dflash_plugin.budget.estimate import PlainTime

_MOST_LEAD = 1024  # In plain steps. Under a steady load, leads would grow without bound.


class PlainSchedule:
    """One for each scheduler. It counts how far each request has got, in plain steps."""

    def __init__(self) -> None:
        self._running: dict[str, int] = {}
        self._ended: list[int] = []
        self._num_repeats = 0

    def repeat(self) -> None:
        """For a plain step of the last one's requests. It counts once it has been timed."""
        self._num_repeats += 1

    def advance(self, num_tokens: dict[str, int], plain: PlainTime | None) -> float:
        """Takes the new tokens of each request that decoded in a step. Returns their seconds."""
        seconds = 0.0
        if self._num_repeats:
            seconds = self._advance(dict.fromkeys(self._running, self._num_repeats), plain)
            self._num_repeats = 0
        return seconds + self._advance(num_tokens, plain)

    def _advance(self, num_tokens: dict[str, int], plain: PlainTime | None) -> float:
        running = self._running
        slowest = min((running[each] for each in num_tokens if each in running), default=None)
        if slowest is None:
            slowest, ended = 0, []
        else:
            ended = self._ended + [at for req_id, at in running.items() if req_id not in num_tokens]
            ended = [min(at, slowest + _MOST_LEAD) for at in ended if at > slowest]
        reached = [
            running[req_id] if req_id in running else ended.pop() if ended else slowest
            for req_id in num_tokens
        ]
        counts = list(num_tokens.values())
        self._running = dict(zip(num_tokens, map(add, reached, counts), strict=True))
        self._ended = ended
        if plain is None or not num_tokens:
            return 0.0
        if not ended:
            return sum(counts) * float(plain.of(len(counts))) / len(counts)
        num_ahead = len(ended) - np.searchsorted(sorted(ended), reached, "right")
        batch_sizes = len(counts) + num_ahead
        return float(counts @ (plain.of(batch_sizes) / batch_sizes))
