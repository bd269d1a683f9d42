"""Checks and times each kernel: `python -m benchmarks.kernels`.

The shapes are Qwen3-8B's; Qwen3.6-35B-A3B's for a recurrent layer; DeepSeek-V3's for a latent one.
Without a GPU it runs tiny shapes on Triton's interpreter, and the times mean nothing.
"""

import os

from benchmarks.timing import DEVICE, HAS_GPU, replayed

os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"  # Triton reads it as a kernel is defined.

from dataclasses import replace
from functools import partial

from dflash_kernels import checks
from dflash_kernels.examples import Shape
from dflash_kernels.op import Op
from harness.kernel_shapes import QWEN3_6_35B

SHAPE = Shape() if HAS_GPU else replace(Shape.small(1), nodes=7, odd=False)
GDN_SHAPE = QWEN3_6_35B if HAS_GPU else SHAPE
BATCHES = (1, 32) if HAS_GPU else (1, 2)


def microseconds(op: Op, shape: Shape) -> float:
    checks.compare(op, op.triton, shape, 0, DEVICE)
    return replayed(partial(op.triton, **checks.example(op, shape, 0, DEVICE)))


def main() -> None:
    print(
        f"Microseconds under graph replay, with {SHAPE.nodes} nodes and {SHAPE.context} tokens.\n"
    )
    print(f"| Kernel | {BATCHES[0]} request | {BATCHES[1]} requests |")
    print("|---|--:|--:|")
    for op in checks.ALL_OPS:
        shape = GDN_SHAPE if op in checks.GDN_OPS else SHAPE
        few, many = (microseconds(op, replace(shape, requests=size)) for size in BATCHES)
        print(f"| {op} | {few:.1f} | {many:.1f} |", flush=True)


if __name__ == "__main__":
    main()
