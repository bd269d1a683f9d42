"""Activation, tapes, and processors with fewer instructions."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from dflash_plugin.cpu import activation
from dflash_plugin.cpu.replay import Replayed
from dflash_plugin.cpu.tape import HostRead, Tape


@pytest.mark.parametrize(
    ("setting", "other", "files", "is_active"),
    [
        ("", None, [], True),
        ("", "cuda", [], False),
        ("", None, ["/dev/nvidia0"], False),
        ("1", None, ["/dev/nvidia0"], True),
        ("0", None, [], False),
    ],
)
def test_activation(setting, other, files, is_active, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {**os.environ, "DFLASH_PLUGIN_CPU": setting, "TRITON_INTERPRET": "1"}
    )
    monkeypatch.setattr(activation, "_other_platform", lambda: other)
    monkeypatch.setattr(activation, "gpu_files", lambda: files)
    assert bool(activation.activate.__wrapped__()) == is_active


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("DFLASH_PLUGIN_CPU_KERNELS", "fast")
    with pytest.raises(SystemExit, match="is 'fast'; set it to native or interpret"):
        activation.uses_native_kernels()


@pytest.mark.parametrize(
    "read", [lambda x: int(x[0]), torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0]]
)
def test_a_tape_refuses_host_reads_and_data_dependent_shapes(read):
    with pytest.raises(HostRead), Tape().record():
        read(torch.ones(3))


def test_a_tape_follows_its_buffers_but_not_python_values_or_new_tensors():
    state, tape = {"x": (first := torch.ones(2)), "n": 2}, Tape()
    with tape.record():
        out = torch.cat([state["x"] * state["n"], state["x"].cumsum(0)])
    first.fill_(3)
    state.update(x=torch.zeros(2), n=10)
    tape.replay()
    assert out.tolist() == [6, 6, 3, 6]


def test_replay_turns_itself_off_for_a_model_that_it_would_get_wrong():
    x, calls = torch.ones(2), iter(range(1, 9))
    replayed = Replayed(lambda: x * next(calls), lambda: "key", lambda: None)
    assert [replayed()[0].item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_products_are_right_without_avx(tmp_path):
    env = {
        **os.environ,
        "NUMBA_CPU_NAME": "x86-64-v2",
        "NUMBA_CPU_FEATURES": "",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    code = """
import torch
from dflash_plugin.cpu.native import fixed_point
assert fixed_point._fixed_matmul.entry  # Start-up compiles it, used or not.
x, w = torch.randn(7, 40).bfloat16(), torch.randn(50, 40).bfloat16()
torch.testing.assert_close(fixed_point.pack(w)(x), (x.float() @ w.float().T).bfloat16())
"""
    run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
