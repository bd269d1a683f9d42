import os
import subprocess
import sys
from pathlib import Path

import pytest

import dflash_kernels
from dflash_kernels.checks import ALL_OPS


@pytest.mark.parametrize("architecture", ["80", "90", "100"])
def test_every_kernel_compiles(architecture):
    script = Path(__file__).with_name("compile_ahead.py")
    package_root = str(Path(dflash_kernels.__file__).parents[1])
    env = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": package_root}
    run = subprocess.run(
        [sys.executable, script, architecture], env=env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-4000:]
    assert run.stdout.split() == [op.name for op in ALL_OPS]
