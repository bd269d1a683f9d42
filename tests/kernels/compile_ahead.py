"""Compiles every kernel for one GPU architecture, with no GPU: `compile_ahead.py 90`."""

import dataclasses
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from dflash_kernels.checks import ALL_OPS, example
from dflash_kernels.examples import Shape

target = GPUTarget("cuda", int(sys.argv[1]), 32)
backend = make_backend(target)
SHARED_MEMORY = 99 * 1024  # The least of any GPU since sm_80.


def compile_in_place_of_launch(kernel, *args, grid, warmup, **kwargs):
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = bind(*args, **kwargs)
    options, *source = kernel._pack_args(backend, kwargs, bound, specialization, options)
    compiled = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY, (kernel, compiled.metadata.shared)


JITFunction.run = compile_in_place_of_launch
large = dataclasses.replace(Shape(), vocabulary=4096, layers=2)
for op in ALL_OPS:
    op.triton(**example(op, large, 0, "cpu"))
    op.triton(**example(op, Shape.small(target.arch), target.arch, "cpu"))
    print(op)
