"""Compiles the NumPy reference of a `HostOp` with numba, and launches it on tensors."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from dflash_kernels.op import Implementation, map_tensors
from dflash_plugin.cpu.native.compiling import compile_kernel
from dflash_plugin.cpu.replay import tape


@cache
def _register_helpers(function: Callable[..., Any]) -> None:
    """numba compiles a call only to a function that it has been told of."""
    for name in function.__code__.co_names:
        if inspect.isfunction(helper := function.__globals__.get(name)):
            register_jitable(error_model="numpy")(helper)
            _register_helpers(helper)


def _key_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_key_of, value))
    return value.dtype if isinstance(value, np.ndarray) else type(value)


def _type_of(value: Any) -> Any:
    """With any strides, or a batch of one request would need code of its own."""
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types(list(map(_type_of, value)), type(value))
    kind = numba.typeof(value)
    return kind.copy(layout="A") if isinstance(value, np.ndarray) else kind


class CompiledLoops:
    def __init__(self, loops: Implementation) -> None:
        self._loops = loops
        self._names = list(inspect.signature(loops).parameters)
        self.entries: dict[Hashable, Implementation] = {}  # By the arguments' dtypes.

    def __call__(self, **arguments: Any) -> None:
        with tape.paused() if tape.is_recording() else nullcontext():
            arrays = tuple(map_tensors(lambda t: t.numpy(), arguments[x]) for x in self._names)
        if (key := _key_of(arrays)) not in self.entries:
            _register_helpers(self._loops)
            signature = tuple(map(_type_of, arrays))
            dispatcher = compile_kernel(numba.njit, self._loops, signature)
            self.entries[key] = dispatcher.get_overload(signature)
        tape.launch(partial(self.entries[key], *arrays), ())  # The arrays keep their memory alive.
