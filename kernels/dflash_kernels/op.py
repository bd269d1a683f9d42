"""What every kernel has: a Triton launcher, a reference, and one of them in use."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

Implementation = Callable[..., None]
Array: TypeAlias = Any  # A tensor, which a `HostOp`'s reference gets as a NumPy array.


class Op:
    """A kernel that writes its results into the tensors that it is given.

    The reference is its specification, and lists its arguments. It may read values on the host, so
    it cannot be captured in a graph. A platform with a faster version sets `implementation`.
    """

    def __init__(self, triton: Implementation, reference: Implementation) -> None:
        self.name = reference.__module__.rpartition(".")[2]
        self.triton = triton
        self.reference = reference
        self.implementation = triton

    def __call__(self, **arguments: Any) -> None:
        self.implementation(**arguments)

    def __repr__(self) -> str:
        return self.name


class HostOp(Op):
    """A kernel on integers and float32, whose reference is plain loops over NumPy arrays.

    The CPU platform compiles those loops with numba, so they use only what it supports.
    """

    def __init__(self, triton: Implementation, loops: Implementation) -> None:
        super().__init__(triton, loops)
        self.loops = loops
        self.reference = partial(_run_on_host, loops)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value` is a tensor, a named tuple that holds some, or a constant."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple):
        return type(value)(*[map_tensors(function, field) for field in value])
    return value


def _run_on_host(loops: Implementation, **arguments: Any) -> None:
    copies = []

    def copy_to_host(tensor: torch.Tensor) -> np.ndarray:
        array = tensor.to("cpu", copy=True).numpy()
        copies.append((tensor, array, array.tobytes()))
        return array

    loops(**{name: map_tensors(copy_to_host, value) for name, value in arguments.items()})
    for tensor, array, before in copies:
        if array.tobytes() != before:  # An input may be an expanded view, which cannot be written.
            tensor.copy_(torch.from_numpy(array))
