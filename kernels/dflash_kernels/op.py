"""What every kernel has: a Triton launcher, a PyTorch reference, and one of them in use."""

from collections.abc import Callable
from typing import Any

Implementation = Callable[..., None]


class Op:
    """A kernel that writes its results into the tensors that it is given.

    The reference is its specification and may read values on the host, so it cannot be captured
    in a graph. A platform with a faster version assigns it to `implementation`.
    """

    def __init__(self, triton: Implementation, reference: Implementation) -> None:
        self.name = reference.__module__.rpartition(".")[2]
        self.triton = triton
        self.reference = reference
        self.implementation = triton

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.implementation(*args, **kwargs)

    def __repr__(self) -> str:
        return self.name
