"""The two routes for a step's trees, and which of them each size of step takes.

Fused: `tree_attention` reads the context and the tree. Split: the backend's own kernel reads the
context, and `merge_tree` adds the tree. Neither is faster on every card and at every size.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dflash_kernels.attention.tilings import Tiling

SPLIT = "split"


class Size(NamedTuple):
    rows: int  # Of the longest tree.
    num_reqs: int


class Choice(NamedTuple):
    is_split: bool
    tiling: Tiling | None = None  # The fused kernel's. It also serves what a backend has left out.


class Candidates(NamedTuple):
    """What has passed its check, for trees of some number of rows."""

    can_split: bool
    tilings: Sequence[Tiling]  # The usual one first.

    @property
    def by_name(self) -> dict[str, Choice]:
        fused = {name_of(tiling): Choice(False, tiling) for tiling in self.tilings}
        return fused | ({SPLIT: Choice(True)} if self.can_split else {})


Timings = dict[str, float]  # By a candidate's name: microseconds, summed over context lengths.


def name_of(tiling: Tiling) -> str:
    return f"fused {tiling.rows}x{tiling.keys}x{tiling.programs_per_multiprocessor}"


def _fastest(candidates: Candidates, timings: Timings | None) -> Choice:
    """With no timings it splits, which costs little more than the backend's own kernel."""
    if timings is None:
        return Choice(candidates.can_split, next(iter(candidates.tilings), None))
    tiling = min(candidates.tilings, key=lambda each: timings[name_of(each)], default=None)
    return Choice(min(candidates.by_name, key=timings.__getitem__) == SPLIT, tiling)


class Routes:
    """A step's choice depends on its size alone, so a graph's replay agrees with its capture."""

    def __init__(
        self, candidates: Mapping[int, Candidates], timings: Mapping[Size, Timings]
    ) -> None:
        """`candidates` are by rows. A size takes the choice of the nearest that was timed."""
        self._candidates = candidates
        self._timings = timings
        self._choices: dict[Size, Choice] = {}

    @classmethod
    def untimed(cls, tree_len: int, is_split: bool) -> "Routes":
        return cls({tree_len: Candidates(is_split, ())}, {})

    def choose(self, size: Size) -> Choice:
        if size not in self._choices:
            rows = min(each for each in self._candidates if each >= size.rows)
            nearest = min(
                (each for each in self._timings if each.rows == rows),
                key=lambda each: abs(math.log(each.num_reqs / size.num_reqs)),
                default=size,
            )
            self._choices[size] = _fastest(self._candidates[rows], self._timings.get(nearest))
        return self._choices[size]

    def __str__(self) -> str:
        """Such as "4 rows fused; 8 rows fused, split from 16 requests"."""
        parts = []
        for rows in self._candidates:
            sizes = sorted(each for each in self._timings if each.rows == rows) or [Size(rows, 1)]
            runs = itertools.groupby(sizes, lambda each: self.choose(each).is_split)
            words = [
                (SPLIT if is_split else "fused")
                + (f" from {next(run).num_reqs} requests" if place else "")
                for place, (is_split, run) in enumerate(runs)
            ]
            parts.append(f"{rows} rows {', '.join(words)}")
        return "; ".join(parts)
