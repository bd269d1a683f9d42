"""Records tensor operations once and replays them on the same memory, as a CUDA graph does.

Python is skipped on replay, so the rules are a graph's rules: no reading of tensor values on the
host, no shapes that depend on them, and Python values stay as they were when recorded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_recording: "Tape | None" = None
_arena: list[torch.Tensor] = []  # Temporaries, shared by all tapes so that they stay in cache.


class HostRead(RuntimeError):
    """The recorded code used a tensor's value on the host."""


def _users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


_IDLE = _users(torch.empty(1))


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty`, but while recording it reuses memory that is no longer referenced."""
    if _recording is None:
        return torch.empty(shape, dtype=dtype)
    size = torch.Size(shape).numel() * dtype.itemsize
    capacity = 1 << max(size - 1, 63).bit_length()
    space = next((t for t in _arena if t.numel() == capacity and _users(t) == _IDLE), None)
    if space is None:
        _arena.append(space := torch.empty(capacity, dtype=torch.uint8))
    return space[:size].view(dtype).view(shape)


def note_launch(launch: Callable[[], object], args: Sequence[object]) -> None:
    """Record work that PyTorch's dispatcher does not see, if a tape is recording."""
    if _recording is not None:
        _recording.add(launch, args)


@contextmanager
def _recording_on(tape: "Tape | None") -> Iterator[None]:
    global _recording
    previous, _recording = _recording, tape
    try:
        yield
    finally:
        _recording = previous


def _reads_on_host(op: Any, args: Sequence[Any]) -> bool:
    if op.overloadpacket in (aten.index, aten.index_put_, aten.index_put):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _HOST_READS.isdisjoint(op.tags) or op.overloadpacket in (aten.item, aten.is_nonzero)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _rerun(op: Any, args: Any, kwargs: Any, outputs: list[torch.Tensor]) -> None:
    for output, fresh in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
        if output is not None:
            output.copy_(fresh)


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Callable[[], object]] = []
        self._alive: list[object] = []

    @contextmanager
    def record(self) -> Iterator[None]:
        with _recording_on(self), self:
            yield

    def replay(self) -> None:
        for step in self._steps:
            step()

    def add(self, step: Callable[[], object], uses: Sequence[object] = ()) -> None:
        self._steps.append(step)
        shared = {_storage(space) for space in _arena}
        self._alive += [
            x.untyped_storage()
            for x in uses
            if isinstance(x, torch.Tensor) and _storage(x) not in shared
        ]

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_on_host(op, args):
            raise HostRead(f"{op} needs a tensor's value on the host")
        with _recording_on(None):  # A custom operator is replayed whole.
            result = op(*args, **kwargs)
        if op.overloadpacket in _ALLOCATIONS:
            return result
        inputs = {_storage(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        outputs = tree_leaves(result)
        is_view = all(x is not None and _storage(x) in inputs for x in outputs)
        if op._schema.is_mutable or not is_view:
            # Aliases pin the memory and the shapes as they are now.
            args, kwargs, outputs = tree_map_only(torch.Tensor, aten.alias, (args, kwargs, outputs))
            self.add(partial(_rerun, op, args, kwargs, outputs))
        return result
