"""Calls native code with the arguments of one of vLLM's kernels.

An argument that we do not know may change what the others mean, so vLLM's own kernel then runs.
"""

import inspect
from collections.abc import Callable, Collection
from functools import cache, wraps
from typing import Any

from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.engine.log import logger

# The native kernels assume these arguments, where a kernel has them.
_USUAL = {
    "adaptive": False,
    "cp_size": 1,
    "sample_probabilistic": False,
    "has_idx_mapping": True,
    "precomputed_new_computed": True,
    "conv_state_dim_first": False,
    "zero_temporal_token_bias": False,
    "skip_temporal_state_copy": False,
}
_DEFAULTS = {"is_single_token": False}  # For a version whose kernel lacks the argument.
_DERIVED = {"programs_0", "programs_1", "output_strides"}


def _warn_of_fallback(name: str, arguments: Collection[str]) -> None:
    logger.warning_once(
        f"dflash-plugin runs vLLM's {name} on Triton's interpreter, which is slow: its native "
        f"code differs from it in the arguments {', '.join(sorted(arguments))}."
    )


@cache
def _plain(name: str) -> str:
    """BLOCK_SIZE is a tile's size, and must not pass for block_size, which is the KV cache's."""
    return name if name == "BLOCK_SIZE" else name.lower().removesuffix("_ptr")


class InPlaceOfKernel:
    """A native parameter takes the Triton argument of its name, or the grid's `programs_N`."""

    def __init__(self, native: Kernel, original: Any, ignored: Collection[str] = ()) -> None:
        self._native = native
        self._original = original
        self._names = [_plain(name) for name in original.arg_names]
        self._assumed = _USUAL.keys() & self._names
        unknown = set(self._names) - {*native.names, *ignored, *_USUAL, "BLOCK_SIZE"}
        missing = set(native.names) - {*self._names, *_DEFAULTS, *_DERIVED}
        self.mismatched = unknown | missing

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        if self.mismatched:
            _warn_of_fallback(self._original.fn.__name__, self.mismatched)
            return self._original[grid]

        def launch(*args: Any, **kwargs: Any) -> None:
            given: dict[str, Any] = _DEFAULTS.copy()
            given.update(zip(self._names, args, strict=False))
            given.update((_plain(name), value) for name, value in kwargs.items())
            programs = grid({"BLOCK_SIZE": 1}) if callable(grid) else grid  # Only rows matter then.
            given["programs_0"], given["programs_1"] = (*programs, 1)[:2]
            contents = given.get("write_contents")
            is_rare = any(given.get(name, _USUAL[name]) != _USUAL[name] for name in self._assumed)
            if is_rare or (contents is not None and contents.is_floating_point()):
                return self._original[grid](*args, **kwargs)
            if "output_stride" in given:  # A number for one tensor, and a table for several.
                given["output_strides"] = given["output_stride"] if given["multi_group"] else None
                given["output_stride"] = 0 if given["multi_group"] else given["output_stride"]
            self._native(*(given[name] for name in self._native.names))

        return launch


def in_place_of_launcher(
    native: Callable[..., Any],
    original: Callable[..., Any],
    ignored: Collection[str] = (),
    rare: Collection[str] = (),
) -> Callable[..., Any]:
    """`native` serves a call unless that sets one of `rare`, or an argument that we do not know."""
    parameters = inspect.signature(original).parameters
    served = inspect.signature(native).parameters
    missing = {
        name for name, each in served.items() if each.default is each.empty
    } - parameters.keys()
    unset = {
        name: None if parameter.default is parameter.empty else parameter.default
        for name, parameter in parameters.items()
    }
    handled = {*served, *ignored}

    def is_set(name: str, value: Any) -> bool:
        default = unset.get(name)
        return type(value) is not type(default) or value != default

    @wraps(original)
    def launch(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        unserved = {name for name in given.keys() - handled if is_set(name, given[name])}
        if not (unserved or missing):
            return native(**{name: value for name, value in given.items() if name in served})
        if mismatched := missing.union(unserved).difference(rare):
            _warn_of_fallback(original.__name__, mismatched)
        return original(*args, **kwargs)

    return launch
