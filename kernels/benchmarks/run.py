"""Checks and times each kernel, and whole steps, at Qwen3-8B's shapes. It needs torch and triton.

    python kernels/benchmarks/run.py

Without a GPU it runs tiny shapes on Triton's interpreter, and the times mean nothing.
"""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from timing import DEVICE, HAS_GPU, bytes_per_microsecond, eager, replayed

os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

from whole_step import Steps, flash_attention

from dflash_kernels import checks
from dflash_kernels.examples import Arguments, Shape
from dflash_kernels.op import Op

SHAPE = Shape() if HAS_GPU else replace(Shape.small(1), requests=1, nodes=7, odd=False)
LONG, LONGEST, LARGEST_VOCABULARY = (32768, 100_000, 248320) if HAS_GPU else (200, 300, 400)


def least_bytes(op: Op, shape: Shape, arguments: Arguments) -> float:
    """What the kernel must read and write. Of a table or a cache, that is only some rows."""
    size = shape.dtype.itemsize
    entry = 2 * shape.kv_heads * shape.head_size * size
    match op.name:
        case "store_context":
            return 2 * arguments["kv"].nbytes
        case "move_path":
            return 2 * entry * shape.layers * int((arguments["num_emitted"] - 1).sum())
        case "tree_attention":
            return entry * int(arguments["seq_lens"].sum()) + 2 * arguments["out"].nbytes
        case "lattice":
            return arguments["scores"].nbytes + 2 * arguments["ids"].numel() * shape.rank * size
        case "shortlist_logits":
            return arguments["logits"].nbytes + len(arguments["listed"]) * shape.hidden * size
        case "lookup":
            return 4 * shape.requests * shape.context
    return sum(tensor.nbytes for _, tensor in checks.tensors_of(arguments))


def time_kernel(op: Op, shape: Shape, bandwidth: float) -> float:
    checks.compare(op, op.triton, shape, 0, DEVICE)
    arguments = checks.example(op, shape, 0, DEVICE)
    fused, unfused = (
        replayed(partial(op.triton, **arguments)),
        eager(partial(op.reference, **arguments)),
    )
    floor = least_bytes(op, shape, arguments) / bandwidth
    print(
        f"| {op} | {shape.requests} | {shape.context} "
        f"| {fused:.1f} | {unfused:.0f} | {floor:.2f} |",
        flush=True,
    )
    return fused


def time_top_k() -> None:
    logits = torch.randn(SHAPE.depth, LARGEST_VOCABULARY, device=DEVICE, dtype=SHAPE.dtype)
    print(f"Top-16 of {LARGEST_VOCABULARY}, torch: {replayed(partial(logits.topk, 16)):.1f}")
    if HAS_GPU:
        try:
            from flashinfer import top_k
        except ImportError:
            return
        best = partial(top_k, logits, 16, True, deterministic=True)
        print(f"The same, FlashInfer: {replayed(best):.1f}")


def main() -> None:
    bandwidth, ops = bytes_per_microsecond(), {op.name: op for op in checks.ALL_OPS}
    device = torch.cuda.get_device_name() if HAS_GPU else "No GPU: a check only"
    print(f"{device}; copies at {bandwidth / 1000:.0f} GB/s. Times are in microseconds.\n")
    print("| Kernel | Requests | Context | Triton, replayed | PyTorch, eager | Bandwidth floor |")
    print("|---|--:|--:|--:|--:|--:|")
    times = {name: time_kernel(op, SHAPE, bandwidth) for name, op in ops.items()}
    for op in ops.values() if HAS_GPU else ():
        time_kernel(op, replace(SHAPE, requests=16), bandwidth)
    long = replace(SHAPE, context=LONG)
    attention = {
        SHAPE: times["tree_attention"],
        long: time_kernel(ops["tree_attention"], long, bandwidth),
    }
    time_kernel(ops["lookup"], replace(SHAPE, context=LONGEST), bandwidth)

    together = times["build_tree"] + times["walk_tree"] + times["move_path"]
    print(f"\nBuild, walk and commit: {together:.1f}")
    for shape, tree in attention.items():
        flash = replayed(flash_attention(shape, shape.nodes + 1))
        print(
            f"Tree attention over causal flash attention, at {shape.context}: {tree / flash:.2f}x"
        )
    time_top_k()
    steps = Steps(SHAPE)
    first, second = (replayed(steps.draft_pass(is_dflash2), 1) for is_dflash2 in (False, True))
    print(f"Draft pass: {first:.0f}; DFlash2 adds {second / first - 1:.1%}")
    for name, step in (
        ("plain", steps.plain()),
        ("chain", steps.speculative(False)),
        ("tree", steps.speculative(True)),
    ):
        print(f"Whole step, {name}: {replayed(step, 1):.0f}")


if __name__ == "__main__":
    main()
