"""What the compiled kernels need of each GPU, at the shapes of the recipes' targets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dflash_kernels.checks import ALL_OPS
from dflash_kernels.shapes import TARGETS
from harness.compiling import CARDS
from tests.support.marks import slow

EDGE_CASES = "edge-cases"
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("card", "targets", "kernels"),
    [
        ("H100", ["qwen3.8-27b", EDGE_CASES], [op.name for op in ALL_OPS]),
        ("H100", ["kimi-k2.5"], ["merge_tree"]),
        *(slow(card, [*TARGETS, EDGE_CASES], [op.name for op in ALL_OPS]) for card in CARDS),
    ],
    ids=["a hybrid", "MLA", *CARDS],
)
@pytest.mark.timeout(3600)
def test_no_kernel_spills_or_reads_a_key_more_than_twice(card, targets, kernels):
    command = [sys.executable, "-m", "benchmarks.compiled", "--cards", card]
    command += ["--targets", *targets, "--kernels", *kernels]
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}"}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    heading, _, *lines = (line.split("|")[1:-1] for line in run.stdout.splitlines())
    rows = [{x.strip(): y.strip() for x, y in zip(heading, line, strict=True)} for line in lines]
    assert {row["Kernel"] for row in rows} == set(kernels)
    assert all(int(row["Programs on an SM"]) for row in rows)  # It fits in shared memory.
    for row in (each for each in rows if each["Target"] != EDGE_CASES):
        assert row["Spilled bytes"] == row["Scalar conversions"] == "0", row
        assert int(row["Programs on an SM"]) >= (2 if row["Kernel"] == "merge_tree" else 1), row
        if row["Kernel"] == "tree_attention":
            assert int(row["Reads of each key"]) <= (1 if row["Target"] == "qwen3-8b" else 2), row
