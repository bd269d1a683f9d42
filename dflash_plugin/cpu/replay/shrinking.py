"""One tape for any number of rows up to those that it was recorded with.

Speculation changes a step's rows all the time, so tapes of exact shapes would seldom recur. This
one is recorded on a prime number of rows. No other size can equal that, so the rows are known
wherever they appear, and each operation can be cut down to the first few.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from dflash_plugin.cpu.replay.tape import Arena, Resize, Step, Tape, Unrecordable, step_of

PRIMES = (509, 251, 127, 61)  # Beyond the first, Python is a small part of a step.


class ShrinkingTape(Tape):
    """Native kernels do not run while it records, so that a large model starts no slower."""

    is_dry = True

    def __init__(self, rows: int, arena: Arena) -> None:
        super().__init__(arena)
        self._rows = rows
        self._resizes: list[Callable[[int], Step]] = []

    def steps(self, rows: int) -> list[Step]:
        """Making them overwrites the results of the last replay."""
        return [resize(rows) for resize in self._resizes]

    def replay(self) -> None:
        for step in self.steps(self._rows):
            step()

    def narrowed(self, tree: Any, rows: int) -> Any:
        def narrow(x: torch.Tensor) -> torch.Tensor:
            shape = [rows if size == self._rows else size for size in x.shape]
            return x.as_strided(shape, x.stride())

        return tree_map_only(torch.Tensor, narrow, tree)

    def add(self, step: Step, uses: Sequence[object] = (), resize: Resize | None = None) -> None:
        if resize is None:
            raise Unrecordable("a kernel does not say which of its sizes are rows")
        resize(self._rows, self._rows)
        super().add(step, uses)
        self._resizes.append(partial(resize, self._rows))

    def _placed(self, output: torch.Tensor) -> torch.Tensor:
        """Temporaries this large are worth sharing."""
        if not output.is_contiguous():
            return output
        return self._arena.empty(output.shape, output.dtype).copy_(output)

    def _add_operation(self, op: Any, operands: Any) -> None:
        for leaf in tree_leaves(operands):
            sizes = leaf.shape if isinstance(leaf, torch.Tensor) else ()
            is_count = type(leaf) is int and leaf > 0 and leaf % self._rows == 0
            if is_count or any(size > self._rows and size % self._rows == 0 for size in sizes):
                raise Unrecordable(f"{op} has its rows in a number or in a merged dimension")
        operands = tree_map_only(torch.Tensor, self._arena.unseen_alias, operands)
        self._resizes.append(lambda rows: step_of(op, *self.narrowed(operands, rows)))
