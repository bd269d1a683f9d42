"""Records tensor operations once and replays them on the same memory, as a CUDA graph does.

Python is skipped on replay, so the rules are a graph's rules: no reading of tensor values on the
host, no shapes that depend on them, and Python values stay as they were when recorded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.dlpack import to_dlpack

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_VIEWS = {aten.view, aten.slice, aten.select, aten.transpose}  # Common, and never a copy.
_WITH_OUT = {"cat", "stack", "index_select", "sum"}
_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

Step = Callable[[], object]
Resize = Callable[[int, int], Step]  # From the rows that were recorded to the rows that are wanted.

_recording: "Tape | None" = None


class Unrecordable(RuntimeError):
    """The code does something that the tape could not repeat."""


class HostRead(Unrecordable):
    """The recorded code used a tensor's value on the host."""


def _users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


_IDLE = _users(torch.empty(1))


class Arena:
    """Temporaries, used again once the recorded code drops them, so that they stay in cache."""

    def __init__(self) -> None:
        self._spaces: dict[int, list[torch.Tensor]] = defaultdict(list)  # By capacity.
        self._twins: dict[int, torch.Tensor] = {}  # The same memory, by its address.

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        capacity = 1 << max(size - 1, 63).bit_length()
        space = next((x for x in self._spaces[capacity] if _users(x) == _IDLE), None)
        if space is None:
            twin = torch.empty(capacity, dtype=torch.uint8)
            self._twins[_storage(twin)] = twin
            self._spaces[capacity].append(space := torch.from_dlpack(to_dlpack(twin)))
        return space[:size].view(dtype).view(shape)

    def holds(self, tensor: torch.Tensor) -> bool:
        return _storage(tensor) in self._twins

    def unseen_alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """One that does not keep a temporary from being used again."""
        if not self.holds(tensor):
            return aten.alias(tensor)
        memory = self._twins[_storage(tensor)].view(tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


_shared_arena = Arena()


def is_recording() -> bool:
    return _recording is not None


def launch(step: Step, args: Sequence[object], resize: Resize | None = None) -> None:
    """Run work that PyTorch's dispatcher does not see, and record it if a tape is recording."""
    if (tape := _recording) is None:
        step()
        return
    if not tape.is_dry:
        with paused():
            step()
    tape.add(step, args, resize)


@contextmanager
def _recording_on(tape: "Tape | None") -> Iterator[None]:
    global _recording
    previous, _recording = _recording, tape
    try:
        yield
    finally:
        _recording = previous


@contextmanager
def paused() -> Iterator[None]:
    with _recording_on(None), _disable_current_modes():
        yield


def _reads_on_host(op: Any, args: Sequence[Any]) -> bool:
    if op.overloadpacket in (aten.index, aten.index_put_, aten.index_put):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    # Triton's interpreter calls set_ on a kernel's arguments, and then works on them unseen.
    unseen = op.overloadpacket in (aten.item, aten.is_nonzero, aten.set_)
    return unseen or not _HOST_READS.isdisjoint(op.tags)


def _rerun(op: Any, args: Any, kwargs: Any, outputs: list[torch.Tensor]) -> None:
    results = op(*args, **kwargs)
    for output, result in zip(outputs, (results,) if len(outputs) == 1 else results, strict=True):
        output.copy_(result)


def step_of(op: Any, args: Any, kwargs: Any, outputs: list[torch.Tensor]) -> Step:
    """The quickest call that writes `op`'s results to `outputs`, or that does it in place."""
    if not outputs:
        return partial(op, *args, **kwargs)
    name = op.overloadpacket.__name__
    if name in ("to", "clone"):
        return partial(outputs[0].copy_, args[0])
    if (name in _WITH_OUT or torch.Tag.pointwise in op.tags) and len(outputs) == 1:
        with suppress(AttributeError, TypeError, RuntimeError):  # It has no such form.
            step = partial(getattr(torch, name), *args, **kwargs, out=outputs[0])
            step()
            return step
    return partial(_rerun, op, args, kwargs, outputs)


class _NoExports(TorchFunctionMode):
    """These two never reach the dispatcher."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _recording is not None and function in (torch.Tensor.tolist, torch.Tensor.numpy):
            raise HostRead(f"{function.__name__} needs a tensor's value on the host")
        return function(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    is_dry = False

    def __init__(self, arena: Arena = _shared_arena) -> None:
        super().__init__()
        self._arena = arena
        self._steps: list[Step] = []
        self._alive: list[object] = []

    @contextmanager
    def record(self) -> Iterator[None]:
        with _recording_on(self), _NoExports(), self:
            yield

    def replay(self) -> None:
        for step in self._steps:
            step()

    def add(self, step: Step, uses: Sequence[object] = (), resize: Resize | None = None) -> None:
        self._steps.append(step)
        self._alive += [
            x.untyped_storage()
            for x in uses
            if isinstance(x, torch.Tensor) and not self._arena.holds(x)
        ]

    def _placed(self, output: torch.Tensor) -> torch.Tensor:
        return output

    def _add_operation(self, op: Any, operands: Any) -> None:
        # Aliases pin the memory and the shapes as they are now.
        self._steps.append(step_of(op, *tree_map_only(torch.Tensor, aten.alias, operands)))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            op is aten.empty.memory_format
            and kwargs.get("dtype")
            and not kwargs.get("memory_format")
        ):
            return self._arena.empty(args[0], kwargs["dtype"])
        if _reads_on_host(op, args):
            raise HostRead(f"{op} needs a tensor's value on the host")
        with _recording_on(None):  # A custom operator is replayed whole.
            result = op(*args, **kwargs)
        if op.overloadpacket in _ALLOCATIONS or op.overloadpacket in _VIEWS:
            return result
        inputs = {_storage(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if any(_storage(x) not in inputs for x in outputs):
            if isinstance(result, torch.Tensor):
                outputs = [result := self._placed(result)]
            self._add_operation(op, (args, kwargs, outputs))
        elif op._schema.is_mutable:
            self._add_operation(op, (args, kwargs, []))
        return result
