"""How long plain decoding would have taken for the tokens that the requests have got.

Speculation moves some requests ahead of others, and plain decoding would have kept them in one
batch. So tokens are priced by how far each request has got, counted in plain steps. The one that
is furthest pays for a step of its own, and each other pays what it adds to that step.

A request that arrives goes on from where one has ended, as with a client that keeps a number of
requests open.
"""

from __future__ import annotations

from operator import add
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from dflash_plugin.budget.estimate import PlainTime


class PlainSchedule:
    """One for each scheduler."""

    def __init__(self) -> None:
        self._running: dict[str, int] = {}  # The plain step that each request has reached.
        self._ended: list[int] = []  # The same, of those that have ended ahead of a running one.

    def advance(self, num_tokens: dict[str, int], plain: PlainTime | None) -> float:
        """Takes the new tokens of each request that decoded in a step. Returns their seconds."""
        running = self._running
        self._ended += [step for req_id, step in running.items() if req_id not in num_tokens]
        slowest = min((running[each] for each in num_tokens if each in running), default=0)
        goes_on = not running.keys().isdisjoint(num_tokens)
        self._ended = ended = [step for step in self._ended if goes_on and step > slowest]
        before = [
            running[req_id] if req_id in running else ended.pop() if ended else slowest
            for req_id in num_tokens
        ]
        after = list(map(add, before, num_tokens.values()))
        self._running = dict(zip(num_tokens, after, strict=True))
        if plain is None or not num_tokens:
            return 0.0
        by_rank = np.sort([before + ended, after + ended])[:, ::-1]
        added_seconds = np.diff(plain.of(np.arange(by_rank.shape[1] + 1)))
        return float((by_rank[1] - by_rank[0]) @ added_seconds)
