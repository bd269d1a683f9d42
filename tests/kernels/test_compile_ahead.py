import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import dflash_kernels
from dflash_kernels.checks import ALL_OPS, GDN_OPS
from tests.support.marks import slow


@pytest.mark.parametrize("architecture", [slow("80"), "90", slow("100")])
def test_every_kernel_compiles_and_those_of_the_target_fit_their_registers(architecture):
    script = Path(__file__).with_name("compile_ahead.py")
    roots = f"{Path(dflash_kernels.__file__).parents[1]}:{script.parents[2]}"
    env = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": roots}
    run = subprocess.run(
        [sys.executable, script, architecture], env=env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-4000:]
    needs = {name: x for line in run.stdout.splitlines() for name, x in json.loads(line).items()}
    assert list(needs) == [op.name for op in ALL_OPS]
    for launches in needs["tree_attention"].values():
        row_tiles, _, programs = launches["_attend"]["grid"]
        assert row_tiles == 1 and programs > 8  # Each tile of rows would read the cache again.
        if architecture != "80":
            assert [launch["spilled_bytes"] for launch in launches.values()] == [0, 0]
    for launches in needs["merge_mla"].values():
        assert launches["_kernel"]["spilled_bytes"] == 0 or architecture == "80"
    for op in GDN_OPS if architecture == "90" else ():
        assert [needs[op.name][nodes]["_kernel"]["spilled_bytes"] for nodes in ("15", "31")] == [
            0,
            0,
        ]
