import subprocess
import sys
from pathlib import Path

from dflash_kernels.checks import ALL_OPS


def test_the_benchmark_runs_every_kernel_and_step():
    script = Path(__file__).parents[2] / "kernels" / "benchmarks" / "run.py"
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    assert all(f"| {op} |" in run.stdout for op in ALL_OPS) and "Whole step, tree" in run.stdout
