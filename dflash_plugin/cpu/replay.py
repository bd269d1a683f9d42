"""The CPU's graphs: a tape for each shape, recorded once the shape recurs.

Python is about half of a small model's eager step. Unlike `torch.compile`, a tape removes it with
no compiler and no wait at start-up.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from vllm.forward_context import get_forward_context

from dflash_plugin.cpu.tape import Tape, Unrecordable
from dflash_plugin.engine.log import logger

_MAX_TAPES = 128
_MAX_TOKENS = 256  # Beyond this, Python is a small part of a step.
_FEW_ROWS = 16


def are_equal(replayed: Any, result: Any) -> bool:
    return all(map(torch.equal, tree_leaves(replayed), tree_leaves(result)))


class Replayed:
    """`function`, replayed for calls with equal keys. A key of None runs it as it is.

    Results live in the tape's memory, so they are valid until the next tape runs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        key_of: Callable[..., Hashable],
        on_record: Callable[[], None],
        patience: Callable[[Any], int] = lambda _: 0,  # A new key's calls before one is recorded.
    ) -> None:
        self._function, self._key_of, self._on_record = function, key_of, on_record
        self._tapes: dict[Hashable, tuple[Tape, Any]] = {}
        self._is_on, self._is_checked = True, False
        self._patience = patience
        self._misses: Counter[Hashable] = Counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = self._key_of(*args, **kwargs) if self._is_on else None
        if key is None:
            return self._function(*args, **kwargs)
        if key not in self._tapes:
            if self._misses[key] >= self._patience(key):
                return self._record(key, args, kwargs)
            if len(self._misses) > 8 * _MAX_TAPES:
                self._misses.clear()
            self._misses[key] += 1
            return self._function(*args, **kwargs)
        tape, result = self._tapes[key] = self._tapes.pop(key)  # The most recently used is last.
        tape.replay()
        return result if self._is_checked or result is None else self._check(result, args, kwargs)

    def _record(self, key: Hashable, args: Any, kwargs: Any) -> Any:
        self._on_record()
        del self._misses[key]
        tape = Tape()
        try:
            with tape.record():
                result = self._function(*args, **kwargs)
        except Unrecordable as why:
            self._turn_off(str(why))
            return self._function(*args, **kwargs)
        if len(self._tapes) == _MAX_TAPES:
            del self._tapes[next(iter(self._tapes))]
        self._tapes[key] = (tape, result)
        return result

    def _check(self, replayed: Any, args: Any, kwargs: Any) -> Any:
        """A model may do work that a tape cannot see, so hold the first replay to a real run."""
        self._on_record()
        self._is_checked = True
        result = self._function(*args, **kwargs)
        if not are_equal(replayed, result):
            self._turn_off("a replay differed from a real run")
        return result

    def _turn_off(self, reason: str) -> None:
        logger.info("dflash-plugin runs a model without replay, which is slower: %s.", reason)
        self._is_on = False
        self._tapes.clear()


def replayed_on_rows(function: Callable[..., None], on_record: Callable[[], None]) -> Callable:
    """For `function(rows, *flags)`, where the rows may lie anywhere: a few are copied."""
    replayed = Replayed(function, lambda rows, *flags: (len(rows), *flags), on_record)
    buffers: dict[int, torch.Tensor] = {}

    def call(rows: torch.Tensor, *flags: Hashable) -> None:
        if (count := len(rows)) > _FEW_ROWS:
            return function(rows, *flags)
        if count not in buffers:
            buffers[count] = torch.empty_like(rows)
        return replayed(buffers[count].copy_(rows), *flags)

    return call


def forward_key(longest_verified: int, *args: Any, **kwargs: Any) -> Hashable:
    """What a model's operations depend on, in a step with no long prompt in it. Rows first."""
    layers = get_forward_context().attn_metadata
    if not layers:
        return None
    batch = next(iter(layers.values()))
    if batch.max_query_len > longest_verified or batch.num_actual_tokens > _MAX_TOKENS:
        return None
    return (batch.num_actual_tokens, batch.max_query_len > 1, *places_of(batch, args, kwargs))


def places_of(batch: Any, args: Any, kwargs: Any) -> list[Hashable]:
    """Where a model's inputs lie."""
    inputs = [
        (x.data_ptr(), x.shape) if isinstance(x, torch.Tensor) else x
        for x in (*args, *kwargs.values())
    ]
    return [batch.query_start_loc.data_ptr(), batch.seq_lens.data_ptr(), *inputs]
