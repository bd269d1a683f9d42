"""Finds races in a Triton kernel, which its interpreter hides by running everything in turn.

For each address it keeps who wrote it and who has read it since. On a GPU, programs are in no
order, and nor are one program's threads between two barriers. So two accesses, of which one writes,
must be by one program, and either have a barrier between them or be one lane of one warp.
"""

import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from dflash_kernels import device
from harness.compiling import CARDS

_GPU = CARDS["H100"]._replace(multiprocessors=12)
_NOT_KERNELS = (str(Path(triton.__file__).parent), __file__)


class _Access(NamedTuple):
    kind: str
    line: str
    program: tuple
    num_barriers: int  # That the program has passed.
    tile: tuple | None  # Its shape, in a program of one warp.


def _line_in_kernel():
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(_NOT_KERNELS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _are_ordered(first, first_lane, second, second_lane):
    """With several warps, only the compiler knows which of them holds a lane."""
    if first.program != second.program:
        return False
    is_one_thread = first.tile is not None and (first.tile, first_lane) == (
        second.tile,
        second_lane,
    )
    return is_one_thread or first.num_barriers != second.num_barriers


class _Cell:
    """One address: the store that last changed it, and the accesses since."""

    def __init__(self):
        self._value = None
        self._by_kind = {"load": [], "store": [], "atomic": []}

    def add(self, access, lane, value):
        """Returns the earlier accesses that it races with."""
        if access.kind == "store" and value == self._value:  # In any order, this changes nothing.
            return []
        others = {"load": ("store", "atomic"), "atomic": ("load", "store")}
        earlier = [
            x for kind in others.get(access.kind, self._by_kind) for x in self._by_kind[kind]
        ]
        if access.kind == "store":
            self._by_kind = {kind: [] for kind in self._by_kind}
        self._by_kind[access.kind].append((access, lane))
        self._value = None if access.kind == "atomic" else value
        return [
            other for other, its_lane in earlier if not _are_ordered(other, its_lane, access, lane)
        ]


class _Launch:
    def __init__(self, tensors, num_warps):
        storages = [tensor.untyped_storage() for tensor in tensors]
        self._memory = {(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in storages}
        self._num_warps = num_warps
        self._steps = []
        self.num_barriers = defaultdict(int)

    def note(self, kind, pointers, values, mask):
        is_on = np.broadcast_to(mask.data != 0, pointers.data.shape).ravel()
        addresses, line = pointers.data.ravel()[is_on], _line_in_kernel()
        outside = addresses
        for low, high in self._memory:
            outside = outside[(outside < low) | (outside >= high)]
        assert not len(outside), f"{line}: a {kind} outside every tensor"
        program = interpreter_builder.grid_idx
        tile = pointers.data.shape if self._num_warps == 1 else None
        access = _Access(kind, line, program, self.num_barriers[program], tile)
        stored = np.broadcast_to(values, pointers.data.shape).ravel()[is_on]
        self._steps.append((access, addresses, np.flatnonzero(is_on), stored))

    def find_races(self):
        writes = [addresses for access, addresses, *_ in self._steps if access.kind != "load"]
        every, counts = np.unique(np.concatenate([x[1] for x in self._steps]), return_counts=True)
        contested = np.intersect1d(every[counts > 1], np.concatenate([every[:0], *writes]))
        cells = defaultdict(_Cell)
        for access, addresses, lanes, values in self._steps:
            if len(contested) and len(addresses):
                places = np.searchsorted(contested, addresses).clip(max=len(contested) - 1)
                chosen, bits = contested[places] == addresses, values.view(f"u{values.itemsize}")
                columns = (each[chosen].tolist() for each in (addresses, lanes, bits))
                for address, lane, value in zip(*columns, strict=True):
                    for other in cells[address].add(access, lane, value):
                        yield f"{other.kind} at {other.line}, {access.kind} at {access.line}"


@contextmanager
def find_races(tensors=(), honours_barriers=True):
    """Yields a set that gains the races of each launch, which gets a GPU's tiles.

    `tensors` are those that a kernel reaches through a table of addresses. A lane that a load masks
    with no `other` gets all bits set, since a GPU leaves it undefined.
    """
    races, launches, builder = set(), [], interpreter_builder
    run, load = InterpretedFunction.run, builder.create_masked_load
    store, atomic = builder.create_masked_store, builder.create_atomic_rmw

    def watched_run(kernel, *args, **kwargs):
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        launches.append(_Launch([*given, *tensors], kwargs.get("num_warps", 4)))
        run(kernel, *args, **kwargs)
        races.update(launches.pop().find_races())

    def watched_load(pointers, mask, other, *options):
        loaded = load(pointers, mask, other, *options)
        launches[-1].note("load", pointers, loaded.data, mask)
        # The interpreter also drops an `other` of 0, if there is one lane. The compiler does not.
        if other is None and sys._getframe(1).f_locals.get("other") is None:
            bits = loaded.data.view(f"u{loaded.data.itemsize}")
            bits[np.broadcast_to(mask.data == 0, bits.shape)] = np.iinfo(bits.dtype).max
        return loaded

    def watched_store(pointers, values, mask, *options):
        launches[-1].note("store", pointers, values.data, mask)
        return store(pointers, values, mask, *options)

    def watched_atomic(operation, pointers, values, mask, *options):
        launches[-1].note("atomic", pointers, values.data, mask)
        return atomic(operation, pointers, values, mask, *options)

    def watched_barrier():
        launches[-1].num_barriers[builder.grid_idx] += honours_barriers

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(InterpretedFunction, "run", watched_run))
        stack.enter_context(mock.patch.object(device, "limits", lambda _: _GPU))
        # Not the builder's hook, since vLLM's CPU worker turns this function into a no-op.
        stack.enter_context(mock.patch("triton.language.debug_barrier", watched_barrier))
        hooks = {
            "create_masked_load": watched_load,
            "create_masked_store": watched_store,
            "create_atomic_rmw": watched_atomic,
        }
        stack.enter_context(mock.patch.multiple(builder, **hooks))
        yield races
