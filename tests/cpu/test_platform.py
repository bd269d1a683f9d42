"""Activation, tapes, and processors with fewer instructions."""

import os
import platform
import subprocess
import sys
from functools import partial

import pytest
import torch
from vllm.sequence import IntermediateTensors

from dflash_plugin.cpu import activation
from dflash_plugin.cpu.native import layers
from dflash_plugin.cpu.native.fixed_point import pack
from dflash_plugin.cpu.replay.by_shape import Replayed
from dflash_plugin.cpu.replay.host_work import read_host_state
from dflash_plugin.cpu.replay.shrinking import ShrinkingTape
from dflash_plugin.cpu.replay.tape import Arena, HostRead, Tape, Unrecordable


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


def test_a_variable_chooses_the_gpus_path(monkeypatch):
    planted = {"DFLASH_PLUGIN_CPU": "1", "DFLASH_PLUGIN_CPU_PATH": "gpu", "TRITON_INTERPRET": "1"}
    monkeypatch.setattr(os, "environ", os.environ | planted)
    assert activation.activate.__wrapped__().endswith(".GpuEmulationPlatform")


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


def test_one_tape_serves_fewer_rows_and_leaves_the_others_alone():
    torch.manual_seed(0)
    x, scale = torch.randn(61, 40).bfloat16(), torch.randn(40).bfloat16()
    linear, kept = pack(torch.randn(80, 40).bfloat16()), torch.zeros(61, 40)

    def model(x):
        for _ in range(4):
            x = x + layers.silu_and_mul(linear(layers.rms_norm(x[None], scale, 1e-5)))[0]
        return x.float() - x.float().mean(0)  # Across rows, so a stale one would show.

    tape = ShrinkingTape(61, Arena())
    with tape.record():
        kept.copy_(model(x))
    for rows in (61, 1, 7, 40):
        steps = tape.steps(rows)
        x.normal_(), kept.zero_()
        for step in steps:
            step()
        assert torch.equal(kept[:rows], model(x[:rows]))
        assert not kept[rows:].any()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x + torch.arange(len(x))[:, None],
        lambda x: x.flatten().sin(),
        lambda x: layers.silu_and_mul(x.view(-1, 2)),
    ],
    ids=["counted", "merged", "merged in a kernel"],
)
def test_a_tape_refuses_to_shrink_rows_that_it_cannot_find(model):
    x = torch.ones(61, 4)
    with pytest.raises(Unrecordable), ShrinkingTape(61, Arena()).record():
        model(x)


class Counts(torch.nn.Module):
    def __init__(self, note):
        super().__init__()
        self.inner = torch.nn.Identity()
        self.inner.calls, self.inner.notes, self.note = 0, [], note
        self.runs = iter(range(99))  # The watcher cannot see into this.

    def forward(self, x):
        self.note(self.inner, x)
        next(self.runs)
        return x + 1


@pytest.mark.parametrize(
    ("note", "runs"),
    [
        (lambda module, x: None, 2),
        (lambda module, x: setattr(module, "calls", 1), 3),
        (lambda module, x: setattr(module, "calls", module.calls + 1), 9),
        (lambda module, x: setattr(module, "last", x + 1), 9),
        (lambda module, x: module.notes.append(x), 9),
    ],
    ids=["nothing", "a cache", "a counter", "a tensor", "a list"],
)
def test_no_call_is_replayed_that_changes_its_model(note, runs):
    """A first replay equals a real run for all of these, since none changes the result."""
    model, x = Counts(note), torch.ones(2)
    read_state = partial(read_host_state, model)
    replayed = Replayed(model, lambda _: "key", lambda: None, read_state=read_state)
    for _ in range(9):
        assert replayed(x).tolist() == [2, 2]
    assert next(model.runs) == runs


def test_a_replay_is_only_for_the_arguments_that_were_recorded():
    def function(x, more, factor):
        return [(x + more["extra"]) * factor]

    x, extra = torch.ones(1), torch.ones(1)
    replayed = Replayed(function, lambda *_: "key", lambda: None)
    for _ in range(4):
        assert replayed(x, IntermediateTensors({"extra": extra}), 1).pop() == 2
    assert replayed(x, IntermediateTensors({"extra": extra + 1}), 1) == [3]
    assert replayed(x, IntermediateTensors({"extra": extra}), 5) == [10]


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
