"""Compiles and launches native kernels.

A kernel's parameters are annotated `Ints`, `Floats`, `int` or `float`. One may be `Rows`: an int
that a tape may lower, to run the kernel on its first rows alone. If the first two are `thread` and
`threads`, it runs on every thread of PyTorch's own OpenMP team, so that the two never compete for
cores. An int that is annotated with a `Size` or a `Stride` is read from that tensor, not passed.
"""

import contextlib
import ctypes
import inspect
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from numba import cfunc, types

from dflash_plugin.cpu.native import lang
from dflash_plugin.cpu.native.compiling import compile_kernel
from dflash_plugin.cpu.replay import tape

_NUMBA_TYPES = {lang.Ints: lang.INTS, lang.Floats: lang.FLOATS, int: types.int64}
_LLVM_TYPES = {lang.Ints: lang.POINTER, lang.Floats: lang.POINTER, int: lang.I64}
_FORMATS = {lang.Ints: "Qq", lang.Floats: "Qq", int: "q", float: "f"}
_TAGS = {lang.Ints: lang.INT_TAGS, lang.Floats: lang.FLOAT_TAGS}
_ABSENT = (0, 2)

KERNELS: list["Kernel"] = []

with contextlib.suppress(RuntimeError):  # Without F16C, float16 conversions are calls into this.
    llvm.load_library_permanently("libgcc_s.so.1")
_openmp = ctypes.CDLL(torch._C.__file__)
_openmp.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
_openmp.GOMP_parallel.restype = None


@cache
def _linker() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def _link_entry(target: int, kinds: list[ir.Type], threaded: bool) -> int:
    """The address of a function that unpacks one block of arguments and calls `target`."""
    module = ir.Module()
    block_type = ir.LiteralStructType(kinds).as_pointer()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [block_type]), f"entry_{target}")
    b = ir.IRBuilder(entry.append_basic_block())

    def call(location: Any, result: ir.Type, args: list[ir.Value]) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return b.call(b.inttoptr(lang.I64(location), signature.as_pointer()), args)

    queries = (_openmp.omp_get_thread_num, _openmp.omp_get_num_threads) if threaded else ()
    team = [
        b.sext(call(ctypes.cast(query, ctypes.c_void_p).value, lang.I32, []), lang.I64)
        for query in queries
    ]
    block = b.load(entry.args[0], align=1)
    call(target, ir.VoidType(), team + [b.extract_value(block, i) for i in range(len(kinds))])
    b.ret_void()
    _linker().add_module(llvm.parse_assembly(str(module)))
    _linker().finalize_object()
    return _linker().get_function_address(entry.name)


@dataclass(frozen=True)
class Size:
    """Of the tensor parameter `name`. It is 0 if that is None."""

    name: str
    dim: int

    def read(self, tensor: torch.Tensor) -> int:
        return tensor.shape[self.dim]


class Stride(Size):
    def read(self, tensor: torch.Tensor) -> int:
        return tensor.stride(self.dim)


class Kernel:
    """Decorator. Calling the result launches the kernel on tensors, `None`s and numbers."""

    def __init__(self, function: Callable[..., None]) -> None:
        KERNELS.append(self)
        self._function = function
        parameters = list(inspect.signature(function).parameters.values())
        self._threaded = parameters[0].name == "thread"
        parameters = parameters[2:] if self._threaded else parameters
        self.names = [parameter.name for parameter in parameters]
        kinds = [parameter.annotation for parameter in parameters]
        self._derived: dict[str, Size] = {}
        for index, (name, kind) in enumerate(zip(self.names, kinds, strict=True)):
            if isinstance(size := getattr(kind, "__metadata__", [None])[-1], Size):
                self._derived[name] = size
                kinds[index] = lang.Rows if "rows" in kind.__metadata__ else int
        self._kinds = [int if kind is lang.Rows else kind for kind in kinds]
        self._rows_at = None  # Among the packed values, of which a pointer takes two.
        if lang.Rows in kinds:
            before = kinds[: kinds.index(lang.Rows)]
            self._rows_at = sum(2 if kind in _TAGS else 1 for kind in before)
        self._tags = [_TAGS.get(kind) for kind in self._kinds]
        self._pack = struct.Struct("".join(_FORMATS[kind] for kind in self._kinds) + "0q").pack

    @cached_property
    def _compiled(self) -> Any:
        team = [types.int64, types.int64] if self._threaded else []
        signature = types.void(*team, *(_NUMBA_TYPES.get(k, types.float32) for k in self._kinds))
        return compile_kernel(cfunc, self._function, signature)

    @cached_property
    def entry(self) -> int:
        """The kernel's address; the first read compiles it or loads it from the cache."""
        kinds = [_LLVM_TYPES.get(kind, lang.F32) for kind in self._kinds]
        return _link_entry(self._compiled.address, kinds, self._threaded)

    def __call__(self, *args: Any, serial_rows: int = 0, **named: Any) -> None:
        """Up to `serial_rows`, more threads would cost more than they save.

        A named argument that the kernel does not take is left out.
        """
        if named:
            for name, size in self._derived.items():
                named[name] = 0 if named[size.name] is None else size.read(named[size.name])
            args += tuple([named[name] for name in self.names[len(args) :]])
        flat: list[float] = []
        for tags, arg in zip(self._tags, args, strict=True):
            if tags is None:
                flat.append(arg)
            else:
                flat += _ABSENT if arg is None else (arg.data_ptr(), tags[arg.dtype])
        resize = None if self._rows_at is None else partial(self._resized, flat, serial_rows)
        tape.launch(self._bound(flat, serial_rows), args, resize)

    def _bound(self, flat: list[float], serial_rows: int) -> tape.Step:
        is_few = self._rows_at is not None and flat[self._rows_at] <= serial_rows
        threads = torch.get_num_threads() if self._threaded and not is_few else 1
        return partial(_openmp.GOMP_parallel, self.entry, self._pack(*flat), threads, 0)

    def _resized(self, flat: list[float], serial_rows: int, recorded: int, rows: int) -> tape.Step:
        at = self._rows_at
        if at is None or flat[at] != recorded:
            raise tape.Unrecordable(f"the rows of {self._function.__name__} are not the step's")
        return self._bound([*flat[:at], rows, *flat[at + 1 :]], serial_rows)
