"""Compiles all native kernels into the cache: `python -m dflash_plugin.cpu.native.ahead`."""

import importlib
import pkgutil
from functools import cache

from dflash_kernels.checks import example
from dflash_kernels.examples import Shape
from dflash_plugin.cpu import native
from dflash_plugin.cpu.native.launch import KERNELS
from dflash_plugin.cpu.native.ops.registry import COMPILED_LOOPS

_EXAMPLES = 12  # Enough for an optional argument to be both given and left out.


@cache
def compile_all() -> None:
    for module in pkgutil.walk_packages(native.__path__, f"{native.__name__}."):
        importlib.import_module(module.name)
    for kernel in KERNELS:
        assert kernel.entry
    for op, compiled in COMPILED_LOOPS.items():
        for seed in range(_EXAMPLES):
            compiled(**example(op, Shape.small(seed), seed, "cpu"))


if __name__ == "__main__":
    compile_all()
