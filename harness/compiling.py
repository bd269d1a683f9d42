"""Compiles kernels for a GPU, with none at hand. It needs a process without TRITON_INTERPRET."""

import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from dflash_kernels import device

CARDS = {
    "A100": device.Limits(multiprocessors=108, architecture=80, shared_memory=163 << 10),
    "L40S": device.Limits(multiprocessors=142, architecture=89, shared_memory=99 << 10),
    "H100": device.Limits(multiprocessors=132, architecture=90, shared_memory=227 << 10),
    "B200": device.Limits(multiprocessors=148, architecture=100, shared_memory=227 << 10),
}
_REGISTERS = 1 << 16  # Of a multiprocessor.
_RESERVED_BYTES = 1 << 10  # Of shared memory, for each program.


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    shared_memory: int
    registers: int
    spilled_bytes: int
    resident: int  # The programs that fit on one multiprocessor.
    scalar_conversions: int  # Instructions that turn a single float16 into a bfloat16.


def _dump(compiled, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True
        )


def _describe(compiled, grid, card):
    usage = re.search(r"REG:(\d+) STACK:(\d+)", _dump(compiled, "--dump-resource-usage"))
    registers, spilled = map(int, usage.groups())
    shared, threads = compiled.metadata.shared, 32 * compiled.metadata.num_warps
    resident = min(
        _REGISTERS // (threads * triton.cdiv(registers, 8) * 8),
        (card.shared_memory + _RESERVED_BYTES) // (shared + _RESERVED_BYTES),
    )
    conversions = compiled.asm["ptx"].count("cvt.bf16.f16")
    return Launch(compiled.name, grid, shared, registers, spilled, resident, conversions)


def compile_launches(op, arguments, card):
    """What the op would launch on that card."""
    target = GPUTarget("cuda", card.architecture, 32)
    backend, launches = make_backend(target), []

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*args, **kwargs)
        options, *source = kernel._pack_args(backend, kwargs, bound, specialization, options)
        compiled = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        launches.append(_describe(compiled, grid, card))

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(device, "limits", lambda _: card),
    ):
        op.triton(**arguments)
    return launches
