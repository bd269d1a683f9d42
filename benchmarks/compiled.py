"""What each kernel needs of a GPU, from its compiled code: `python -m benchmarks.compiled`.

It needs no GPU, and times nothing. The kernels of layers are compiled for trees of 8 and 32 rows,
and those that read the KV cache also for fp8. Each row gives the worst of its launches.
"""

import os

os.environ["TRITON_INTERPRET"] = "0"  # Triton reads it as a kernel is defined.

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from dflash_kernels import checks
from dflash_kernels.examples import Shape
from dflash_kernels.limits import MAX_GDN_ROWS
from dflash_kernels.op import Op
from dflash_kernels.shapes import TARGETS
from harness.compiling import CARDS, Launch, compile_launches

_READ_THE_CACHE = (checks.tree_attention, checks.merge_tree, checks.move_path)
EDGE_CASES = "edge-cases"
COLUMNS = ["Registers", "Spilled bytes", "Shared KiB", "Programs on an SM", "Scalar conversions"]


def variants_of(op: Op, shape: Shape) -> Iterator[Shape]:
    shape = replace(shape, layers=2)
    if op is not checks.rank_logits:  # The others only index by it.
        shape = replace(shape, vocabulary=4096)
    sizes = (7, 31) if op in (checks.tree_attention, *checks.GDN_OPS) else (31,)
    for nodes, fp8 in itertools.product(sizes, (False, True)[: 1 + (op in _READ_THE_CACHE)]):
        yield replace(shape, nodes=nodes, fp8=fp8)


def edge_cases_of(op: Op) -> list[Shape]:
    """Those of the check at start-up, and a recurrent layer's largest tree. They may spill."""
    shapes = checks.start_up_shapes(op, torch.bfloat16, fp8=False)
    return (
        [*shapes, replace(shapes[-1], nodes=MAX_GDN_ROWS - 1)] if op in checks.GDN_OPS else shapes
    )


def shapes_of(op: Op, target: str) -> list[Shape]:
    if target == EDGE_CASES:
        return edge_cases_of(op)
    shape = TARGETS[target].shape_for(op)
    return list(variants_of(op, shape)) if shape else []


def summarise(launches: list[Launch]) -> list[int | str]:
    # Each tile of rows reads the context once. `merge_tree` leaves it to the backend.
    reads = [launch.grid[0] for launch in launches if launch.kernel == "_attend"]
    return [
        max(launch.registers for launch in launches),
        max(launch.spilled_bytes for launch in launches),
        -(-max(launch.shared_memory for launch in launches) // 1024),
        min(launch.resident for launch in launches),
        max(launch.scalar_conversions for launch in launches),
        max(reads, default=""),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [op.name for op in checks.ALL_OPS]
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument(
        "--targets", nargs="+", choices=[*TARGETS, EDGE_CASES], default=list(TARGETS)
    )
    parser.add_argument("--kernels", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    print(f"| Card | Target | Kernel | {' | '.join(COLUMNS)} | Reads of each key |")
    print("|---|---|---|--:|--:|--:|--:|--:|--:|")
    for card, target, name in itertools.product(
        arguments.cards, arguments.targets, arguments.kernels
    ):
        op = getattr(checks, name)
        if shapes := shapes_of(op, target):
            launches = [
                launch
                for variant in shapes
                for launch in compile_launches(
                    op, checks.example(op, variant, 0, "cpu"), CARDS[card]
                )
            ]
            cells = [card, target, name, *summarise(launches)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
