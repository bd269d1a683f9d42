"""The CPU's graphs: a tape for each shape, recorded once the shape recurs.

Python is about half of a small model's eager step. Unlike `torch.compile`, a tape removes it with
no compiler and no wait at start-up.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from vllm.forward_context import get_forward_context
from vllm.sequence import IntermediateTensors

from dflash_kernels.limits import MIN_TREE_ROWS
from dflash_plugin.cpu.replay.host_work import find_traced_part, read_host_state
from dflash_plugin.cpu.replay.tape import Tape, Unrecordable
from dflash_plugin.engine.compat.patch import Patch
from dflash_plugin.engine.log import logger

FORWARD = Patch(
    "vllm.compilation.wrapper.TorchCompileWithNoGuardsWrapper.forward",
    cause="Python is about half of a small model's eager step",
    until="vLLM has graphs on the CPU that need no compiler",
)
_MAX_TAPES = 128
_MAX_TOKENS = 256  # Beyond this, Python is a small part of a step.


def _say_no_replay(reason: str) -> None:
    logger.info("dflash-plugin runs a model without replay, which is slower: %s.", reason)


def describe(argument: Any) -> Any:
    """What a tape has baked in: where a tensor lies, or the value of anything else."""
    if isinstance(argument, torch.Tensor):
        return (argument.data_ptr(), argument.shape, argument.stride())
    if isinstance(argument, IntermediateTensors):
        return describe(argument.tensors)
    if isinstance(argument, dict):
        return {name: describe(each) for name, each in argument.items()}
    if isinstance(argument, (list, tuple)):
        return [describe(each) for each in argument]
    return argument


class _Recording(NamedTuple):
    tape: Tape
    arguments: Any  # As described.
    result: Any


class Replayed:
    """`function`, replayed for calls with equal keys and arguments. A key of None runs it as it is.

    Results live in the tape's memory, so they are valid until the next tape runs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        key_of: Callable[..., Hashable],
        on_record: Callable[[], None],
        patience: Callable[[Any], int] = lambda _: 0,  # A new key's calls before one is recorded.
        read_state: Callable[[], dict[str, Any]] = dict,  # What a call must leave as it was.
    ) -> None:
        self.function = function
        self._key_of = key_of
        self._on_record = on_record
        self._patience = patience
        self.read_state = read_state
        self._recordings: dict[Hashable, _Recording] = {}  # The most recently used is last.
        self._misses: Counter[Hashable] = Counter()
        self._is_on = True
        self._is_checked = False
        self._has_changed_state = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = self._key_of(*args, **kwargs) if self._is_on else None
        if key is None:
            return self.function(*args, **kwargs)
        if key not in self._recordings:
            if self._misses[key] >= self._patience(key):
                return self._record(key, args, kwargs)
            if len(self._misses) > 8 * _MAX_TAPES:
                self._misses.clear()
            self._misses[key] += 1
            return self.function(*args, **kwargs)

        recording = self._recordings[key] = self._recordings.pop(key)
        if recording.arguments != describe((args, kwargs)):
            return self.function(*args, **kwargs)
        recording.tape.replay()
        if recording.result is None:  # The draft pass writes to its buffers.
            return None
        if not self._is_checked:
            return self._check(recording.result, args, kwargs)
        return with_new_containers(recording.result)

    def _record(self, key: Hashable, args: Any, kwargs: Any) -> Any:
        self._on_record()
        del self._misses[key]
        tape = Tape()
        before = self.read_state()
        try:
            with tape.record():
                result = self.function(*args, **kwargs)
        except Unrecordable as why:
            self._turn_off(str(why))
            return self.function(*args, **kwargs)

        after = self.read_state()
        if after != before:
            self._recordings.clear()
            if self._has_changed_state:  # The first time may only have filled a cache.
                name = next(x for x in before | after if before.get(x, ...) != after.get(x, ...))
                self._turn_off(f"its forward pass changes {name}")
            self._has_changed_state = True
            return result
        if len(self._recordings) == _MAX_TAPES:
            del self._recordings[next(iter(self._recordings))]
        self._recordings[key] = _Recording(tape, describe((args, kwargs)), result)
        return with_new_containers(result)

    def _check(self, replayed: Any, args: Any, kwargs: Any) -> Any:
        """A model may do work that a tape cannot see, so hold the first replay to a real run."""
        self._on_record()
        self._is_checked = True
        result = self.function(*args, **kwargs)
        if not all(map(torch.equal, tree_leaves(replayed), tree_leaves(result))):
            self._turn_off("a replay differed from a real run")
        return result

    def _turn_off(self, reason: str) -> None:
        _say_no_replay(reason)
        self._is_on = False
        self._recordings.clear()


def with_new_containers(result: Any) -> Any:
    """The caller may change the lists that it is given."""
    return tree_map(lambda leaf: leaf, result)


class StepShape(NamedTuple):
    """What a model's operations depend on, beside its arguments."""

    num_tokens: int
    may_branch: bool
    buffers: tuple[int, int]


def _shape_of_step(longest_verified: int, *_: Any, **__: Any) -> StepShape | None:
    """None for a step with a long prompt in it, or one that vLLM would not run as traced."""
    context = get_forward_context()
    if not context.attn_metadata or context.skip_compiled:
        return None
    batch = next(iter(context.attn_metadata.values()))
    if batch.max_query_len > longest_verified or batch.num_actual_tokens > _MAX_TOKENS:
        return None
    buffers = (batch.query_start_loc.data_ptr(), batch.seq_lens.data_ptr())
    return StepShape(batch.num_actual_tokens, batch.max_query_len >= MIN_TREE_ROWS, buffers)


def replay_model(
    model: nn.Module,
    longest_verified: int,
    on_record: Callable[[], None],
    patience: Callable[[StepShape], int] = lambda _: 0,
) -> nn.Module | None:
    """Returns the part of it whose `forward` is now a `Replayed`."""
    part = find_traced_part(model)
    if part is None:
        _say_no_replay(f"vLLM does not trace {type(model).__name__} in one piece")
        return None
    replayed = Replayed(
        part.forward,
        key_of=partial(_shape_of_step, longest_verified),
        on_record=on_record,
        patience=patience,
        read_state=partial(read_host_state, model),
    )
    FORWARD.replace(replayed, on=part)
    return part
