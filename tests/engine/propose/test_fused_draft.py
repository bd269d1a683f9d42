"""The draft fuses its norm, rotary and cache write where vLLM's own does: on FlashInfer."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from triton.runtime import interpreter

from dflash_kernels.fp8 import FP8
from dflash_plugin.checkpoint.stored import StoredDraft, write_draft
from harness.checkpoints import random_tensors
from harness.engine import dflash, engine, greedy
from harness.oracles import TorchOracle, assert_proposals
from harness.pairs import tiny_pair
from harness.tiny_models import DRAFT, prompts


def fused_kernel(qkv, q_norm, k_norm, cos_sin, positions, slots, keys, values, *sizes, **fp8):
    """What vLLM's CUDA kernel does."""
    heads, kv_heads, size, width, eps = sizes
    cos, sin = cos_sin[positions, None].float().chunk(2, -1)

    def finish(x, weight):
        x = torch.rms_norm(x.float(), [size], weight.float(), eps)
        first, second, rest = x.split([width // 2, width // 2, size - width], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    q, k, v = qkv.unflatten(1, (-1, size)).split([heads, kv_heads, kv_heads], 1)
    rows = (slots >= 0).nonzero().flatten()
    for cache, new in ((keys, finish(k, k_norm)), (values, v)):
        new = new.to(FP8).view(cache.dtype) if fp8["kv_cache_dtype"] == "fp8" else new
        cache[slots[rows] // cache.shape[1], slots[rows] % cache.shape[1]] = new[rows].to(cache)
    return finish(q, q_norm).flatten(1).to(qkv.dtype), None, None


@pytest.fixture
def on_flashinfer(monkeypatch):
    """Once called, vLLM takes the CPU's backend for that. Returns the fused kernel's calls."""
    from vllm.model_executor.models import qwen3_dflash

    from dflash_plugin.cpu.layers.attention import PagedBackend

    if not hasattr(qwen3_dflash, "dflash_qknorm_rope_kv_insert"):
        pytest.skip("this vLLM's draft fuses nothing")

    def switch():
        calls = []
        kernel = lambda *args, **kwargs: calls.append(1) or fused_kernel(*args, **kwargs)  # noqa: E731
        monkeypatch.setattr(qwen3_dflash.ops, "fused_qknorm_rope_cache", kernel)
        monkeypatch.setattr(qwen3_dflash, "current_platform", SimpleNamespace(is_cuda=lambda: True))
        monkeypatch.setattr(PagedBackend, "get_name", staticmethod(lambda: "FLASHINFER"))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        return calls

    return switch


def random_draft(folder, **changes):
    spec = replace(DRAFT, head_size=64, **changes)
    write_draft(StoredDraft(spec, random_tensors(spec)), folder / "draft")
    return folder / "draft"


@pytest.mark.parametrize(
    ("changes", "is_fused"),
    [
        ({}, True),
        ({"rope": DRAFT.rope | {"partial_rotary_factor": 0.5}}, True),
        ({"neox": False}, False),
        ({"value_scale": 0.6}, False),
    ],
    ids=["plain", "partial rotary", "interleaved rotary", "value scale"],
)
def test_proposals_equal_the_oracles(changes, is_fused, on_flashinfer, tmp_path):
    target, draft = tiny_pair("dense").target, random_draft(tmp_path, **changes)
    calls = on_flashinfer()
    with engine(target, dflash(draft), enforce_eager=True) as e:
        for output in e.generate(prompts(2, 15, 33), greedy(8)):
            assert_proposals(TorchOracle(target, draft), output, e.proposals(output))
    assert bool(calls) == is_fused


def test_one_launch_writes_an_fp8_context_as_the_backend_would(
    on_flashinfer, monkeypatch, tmp_path
):
    """That kernel is vLLM's own. Triton's interpreter narrows floats wrongly, so torch does."""

    def narrow(numbers, source, wanted, rounding):
        if not source.is_fp32():
            return convert(numbers, source, wanted, rounding)
        kinds = (FP8, torch.uint8) if wanted.is_fp8() else (torch.bfloat16, torch.uint16)
        return torch.tensor(numbers).to(kinds[0]).view(kinds[1]).numpy()

    convert = interpreter._convert_float
    monkeypatch.setattr(interpreter, "_convert_float", narrow)
    target, draft = tiny_pair("dense").target, random_draft(tmp_path)

    def cache_after_a_prompt(is_fused):
        settings = {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "enforce_eager": True}
        with engine(target, dflash(draft), **settings) as e:
            model = e.runner.speculator.model
            assert (model.context_store._write_fp8 is not None) == is_fused
            e.generate(prompts(32), greedy(1))
            return torch.stack([x.attn.kv_cache[1:3].view(FP8).float() for x in model.attentions])

    expected = cache_after_a_prompt(is_fused=False)
    on_flashinfer()
    error = (cache_after_a_prompt(is_fused=True) - expected).norm() / expected.norm()
    assert error < 0.02  # The two round to bfloat16 at different points.
