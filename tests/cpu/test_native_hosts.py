"""Native kernels on other hosts: small stacks, other Pythons, and a bad kernel cache."""

import ast
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch

from dflash_plugin.cpu import native
from dflash_plugin.cpu.native import matmul, truncation
from dflash_plugin.cpu.native.compiling import compile_kernel
from dflash_plugin.cpu.native.lang import stack_floats
from harness.engine import vllm_log

TOP_P = """
import torch
from dflash_plugin.cpu.native.truncation import top_k_top_p
torch.set_num_threads(2)
logits = torch.zeros(2, 248_320)
logits[:, -1] = 50
assert top_k_top_p(logits, None, torch.tensor([0.9, 0.9])).isfinite().sum() == 2
"""


def test_top_p_over_qwens_vocabulary_on_a_2_mib_stack():
    """Threads get that much under `ulimit -s unlimited`."""
    assert truncation._truncate.entry
    env = {**os.environ, "OMP_NUM_THREADS": "2", "OMP_STACKSIZE": "2M"}
    run = subprocess.run([sys.executable, "-c", TOP_P], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_kernel_whose_stack_would_grow_with_its_input_does_not_compile(tmp_path, monkeypatch):
    def grows(size):
        return stack_floats(size)[0]

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with pytest.raises(numba.TypingError, match=r"stack_floats\(size\)"):
        compile_kernel(numba.cfunc, grows, "float32(int64)")


def test_every_kernel_releases_what_it_takes_from_the_heap():
    def count_calls(function, prefix):
        calls = [node.func for node in ast.walk(function) if isinstance(node, ast.Call)]
        return sum(getattr(call, "id", "").startswith(prefix) for call in calls)

    modules = [ast.parse(path.read_text()) for path in Path(native.__path__[0]).rglob("*.py")]
    users = [node for module in modules for node in module.body if count_calls(node, "heap_")]
    assert len(users) > 10
    for function in users:
        assert count_calls(function, "release") == count_calls(function, "heap_"), function.name
        assert not any(isinstance(node, ast.Return) for node in ast.walk(function)), function.name


def test_a_python_that_has_no_name_for_huge_blocks(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    monkeypatch.setattr(matmul, "_huge_pages", matmul._HugePages())
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    torch.testing.assert_close(matmul.PackedLinear(weight)(x), x @ weight.T)


def double(x):
    return 2 * x


def compile_double():
    compiled = compile_kernel(numba.cfunc, double, "int64(int64)")
    assert compiled.ctypes(21) == 42
    return compiled


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda x: x[: len(x) // 2], lambda _: b"\0" * 99]
)
def test_a_damaged_cache_is_compiled_again_and_mended(suffix, damage, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    compile_double()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert compile_double().cache_hits == 0
    assert compile_double().cache_hits == 1


def test_with_no_writable_cache_the_folder_and_the_fix_are_named(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with vllm_log() as log:
        compile_double()
        compile_double()
    (warning,) = [line for line in log if "kernel cache" in line]
    assert str(tmp_path / "file") in warning and "Set NUMBA_CACHE_DIR" in warning
    assert (tmp_path / "file").read_text() == "mine"
