"""Compiles every kernel for one GPU architecture, with no GPU: `compile_ahead.py 90`.

For each kernel it prints one line of JSON: what its launches need at Qwen3-8B's shapes, or
at Qwen3.6-35B-A3B's for a recurrent layer and DeepSeek-V3's for a latent one.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from dflash_kernels import device
from dflash_kernels.checks import ALL_OPS, GDN_OPS, example
from dflash_kernels.examples import Shape
from harness.kernel_shapes import QWEN3_6_35B

MULTIPROCESSORS = {80: 108, 90: 132, 100: 148}
# All but Hopper get the same tiles, which must fit the least of any GPU since sm_80.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024, 100: 99 * 1024}
QWEN3_8B = replace(Shape(), layers=2)
READS_FP8 = ("tree_attention", "move_path", "merge_mla")


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled_bytes": int(stack)}


def launches_of(op, shape, architecture):
    target = GPUTarget("cuda", architecture, 32)
    backend, launches = make_backend(target), {}

    def compile_in_place_of_launch(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*args, **kwargs)
        options, *source = kernel._pack_args(backend, kwargs, bound, specialization, options)
        compiled = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        shared = compiled.metadata.shared
        assert shared <= SHARED_MEMORY[architecture], (kernel, shared)
        launches[kernel.__name__] = {"grid": grid, "shared": shared, **resources(compiled)}

    JITFunction.run = compile_in_place_of_launch
    device.limits = lambda _: device.Limits(MULTIPROCESSORS[architecture], architecture)
    op.triton(**example(op, shape, 0, "cpu"))
    return launches


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    for op in ALL_OPS:
        launches_of(op, Shape.small(architecture), architecture)
        shape = QWEN3_8B if op.name == "rank_logits" else replace(QWEN3_8B, vocabulary=4096)
        sizes = (15, 31) if op.name == "tree_attention" else (31,)
        if op in GDN_OPS:
            shape, sizes = replace(QWEN3_6_35B, layers=2), (15, 31, 63)
        found = {
            nodes: launches_of(op, replace(shape, nodes=nodes), architecture) for nodes in sizes
        }
        if op.name in READS_FP8:
            found["fp8"] = launches_of(op, replace(shape, fp8=True), architecture)
        print(json.dumps({op.name: found}))
