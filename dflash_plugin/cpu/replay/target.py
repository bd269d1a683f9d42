"""Replays the target's forward pass for any batch, from tapes recorded at start-up."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from vllm.forward_context import get_forward_context

from dflash_plugin.cpu.replay.by_shape import Replayed, describe, with_new_containers
from dflash_plugin.cpu.replay.shrinking import ShrinkingTape
from dflash_plugin.cpu.replay.tape import Arena, Step, Unrecordable
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.log import logger


class _Recording(NamedTuple):
    tape: ShrinkingTape
    batch: Any
    inputs: tuple[Any, Any]
    result: Any


def _places_of(batch: Any, args: Any, kwargs: Any) -> object:
    return batch.query_start_loc.data_ptr(), batch.seq_lens.data_ptr(), describe((args, kwargs))


class ReplayedTarget:
    """`fallback`'s function, whose first call with `rows` tokens is a dummy's: it only records.

    The operations may depend on which of `query_lengths` is the first to cover a batch's longest
    query. `fallback` serves a model whose tapes cannot shrink, and any larger batch.
    """

    def __init__(
        self,
        fallback: Replayed,
        rows: int,
        query_lengths: Sequence[int],
        on_record: Callable[[], None],
    ) -> None:
        self._forward = fallback.function
        self._fallback = fallback
        self._on_record = on_record
        self.rows = rows
        self._lengths = [*(n for n in query_lengths if n < rows), rows]
        self._recordings: list[_Recording] = []
        self._unchecked = set(range(len(self._lengths)))
        self._is_on = True
        self._cut = lru_cache(512)(self._cut_to)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = get_forward_context()
        layers = {} if context.skip_compiled else context.attn_metadata
        batch = next(iter(layers.values())) if layers else None
        if batch is None or not self._is_on or batch.num_actual_tokens > self.rows:
            return self._fallback(*args, **kwargs)
        if not self._recordings:
            return self._record(layers, args, kwargs)
        kind = bisect_left(self._lengths, batch.max_query_len)
        steps, places, result = self._cut(kind, batch.num_actual_tokens)
        if places != _places_of(batch, args, kwargs):
            return self._fallback(*args, **kwargs)
        for step in steps:
            step()
        if kind in self._unchecked:
            return self._check(kind, result, args, kwargs)
        return with_new_containers(result)

    def _record(self, layers: dict[str, Any], args: Any, kwargs: Any) -> Any:
        batch, arena = next(iter(layers.values())), Arena()
        if batch.num_actual_tokens < self.rows:
            return self._forward(*args, **kwargs)
        host_state = self._fallback.read_state()
        for length in self._lengths:
            for metadata in (each for each in layers.values() if type(each) is type(batch)):
                set_fields(metadata, max_query_len=length)
            tape = ShrinkingTape(self.rows, arena)
            try:
                with tape.record():
                    result = self._forward(*args, **kwargs)
            except Unrecordable as why:
                self._turn_off(str(why))
                return self._forward(*args, **kwargs)
            self._recordings.append(_Recording(tape, batch, (args, kwargs), result))
        if self._fallback.read_state() != host_state:
            self._turn_off("its forward pass changes its attributes")
        return with_new_containers(result)

    def prepare(self, most_rows: int) -> None:
        """Or the first step of each size would cut its tape, and could not be timed."""
        for kind, rows in product(range(len(self._recordings)), range(1, most_rows + 1)):
            self._cut(kind, min(rows, self.rows))

    def _cut_to(self, kind: int, rows: int) -> tuple[list[Step], object, Any]:
        self._on_record()
        tape, batch, inputs, result = self._recordings[kind]
        places = _places_of(batch, *tape.narrowed(inputs, rows))
        return tape.steps(rows), places, tape.narrowed(result, rows)

    def _check(self, kind: int, replayed: Any, args: Any, kwargs: Any) -> Any:
        """A model may do work that a tape cannot see, so hold each first replay to a real run."""
        self._on_record()
        self._unchecked.remove(kind)
        result = self._forward(*args, **kwargs)
        if not all(map(torch.equal, tree_leaves(replayed), tree_leaves(result))):
            self._turn_off("a replay differed from a real run")
        return result

    def _turn_off(self, reason: str) -> None:
        logger.info("dflash-plugin records this model shape by shape, which is slower: %s.", reason)
        self._is_on = False
        self._recordings.clear()
        self._cut.cache_clear()
