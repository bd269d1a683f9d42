"""Holds each kernel to its reference, and with `--time` times it at real shapes.

The shapes are Qwen3-8B's, and Qwen3.8-27B's for a recurrent layer. Without a GPU it runs tiny ones
on Triton's interpreter, and the times mean nothing.
"""

import argparse
import os
import sys
from dataclasses import replace
from functools import partial

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
os.environ["TRITON_INTERPRET"] = str(
    int(DEVICE.type == "cpu")
)  # It is read as kernels are defined.

from dflash_kernels import checks  # noqa: E402
from dflash_kernels.examples import Shape  # noqa: E402
from dflash_kernels.op import Op  # noqa: E402
from dflash_kernels.shapes import TARGETS  # noqa: E402
from dflash_kernels.timing import replayed  # noqa: E402

_BATCHES = (1, 32) if DEVICE.type == "cuda" else (1, 2)


def _check(op: Op) -> str:
    """As an engine does at start-up, which then finds these kernels compiled."""
    reads_fp8 = op in (checks.tree_attention, checks.merge_tree)
    for fp8 in (False, True) if reads_fp8 else (False,):
        for shape in checks.start_up_shapes(op, torch.bfloat16, fp8):
            checks.compare(op, op.triton, shape, 0, DEVICE)
    return "right"


def _check_and_time(op: Op) -> str:
    shape = TARGETS["qwen3-8b"].shape_for(op) or TARGETS["qwen3.8-27b"].shape_for(op)
    if shape is None or DEVICE.type == "cpu":
        shape = replace(Shape.small(1), nodes=7, odd=False)
    times = []
    for batch in (replace(shape, requests=requests) for requests in _BATCHES):
        checks.compare(op, op.triton, batch, 0, DEVICE)
        launch = partial(op.triton, **checks.example(op, batch, 0, DEVICE))
        times.append(f"{replayed(launch, DEVICE, per_graph=10):.1f}")
    return " and ".join(times)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", action="store_true")
    is_timed = parser.parse_args(arguments).time
    times = f"Microseconds in a graph, for {_BATCHES[0]} and {_BATCHES[1]} trees"
    print(f"| Kernel | {times if is_timed else 'In bfloat16'} |\n|---|---|")
    wrong = []
    for op in checks.ALL_OPS:
        try:
            result = _check_and_time(op) if is_timed else _check(op)
        except Exception as error:  # A compiler's errors have no common base class.
            print(f"{op}: {error}", file=sys.stderr)
            result = "**wrong:** " + (str(error).strip() or repr(error)).splitlines()[0]
            wrong.append(op.name)
        print(f"| {op} | {result} |")
    if wrong:
        print(f"These kernels are wrong: {', '.join(wrong)}.", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
