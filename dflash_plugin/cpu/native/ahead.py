"""Compiles all native kernels into the cache: `python -m dflash_plugin.cpu.native.ahead`."""

import importlib
import pkgutil

from dflash_plugin.cpu import native
from dflash_plugin.cpu.native.launch import KERNELS


def compile_all() -> None:
    for module in pkgutil.walk_packages(native.__path__, f"{native.__name__}."):
        importlib.import_module(module.name)
    for kernel in KERNELS:
        assert kernel.entry


if __name__ == "__main__":
    compile_all()
