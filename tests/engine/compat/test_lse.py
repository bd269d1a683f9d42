"""vLLM's own `forward` of the GPU's backends. Their kernels need a GPU, so this holds the calls."""

import inspect
import math
from types import SimpleNamespace

import pytest
import torch

from dflash_plugin.engine.compat.lse import collect_lse, patch_backend_for_lse

TOKENS, HEADS, SIZE = 6, 4, 16
LSE = torch.arange(float(TOKENS * HEADS)).view(TOKENS, HEADS)


class Unset(SimpleNamespace):
    def __getattr__(self, name):
        """Every option that a test does not give is off."""


def run_forward(impl_class, own, metadata):
    """With the log-sum-exp asked for, and then without."""
    ones = {f"_{name}_scale_float": 1.0 for name in "qkv"}
    impl = Unset(head_size=SIZE, num_kv_heads=1, dcp_world_size=1, scale=0.5, **own)
    impl.kv_cache_dtype = "auto"
    query, cache = torch.zeros(TOKENS, HEADS, SIZE), torch.zeros(2, 1, 16, 2 * SIZE)
    arguments = (impl, Unset(**ones), query, None, None, cache, metadata, query.clone())
    with collect_lse() as found:
        impl_class.forward(*arguments)
    impl_class.forward(*arguments)
    return found


def stand_in_for(kernel, flag, lse, asked):
    def run(*args, **kwargs):
        inspect.signature(kernel).bind(*args, **kwargs)
        asked.append(bool(kwargs.get(flag)))
        return (kwargs["out"], lse) if asked[-1] else kwargs["out"]

    return run


@pytest.fixture(autouse=True)
def unpatched():
    patch_backend_for_lse.cache_clear()
    yield
    patch_backend_for_lse.cache_clear()


def test_flash_attention_gives_it_by_head_and_in_base_e(monkeypatch):
    from vllm.v1.attention.backends import flash_attn

    asked, kernel = [], flash_attn.FA4DenseAttentionKernel
    run = stand_in_for(lambda **_: None, "return_softmax_lse", LSE.T.contiguous(), asked)
    monkeypatch.setattr(flash_attn, "flash_attn_varlen_func", run, raising=False)
    monkeypatch.setattr(kernel, "kernel", vars(kernel)["kernel"])  # So that it is put back.
    patch_backend_for_lse("FLASH_ATTN")
    own = {"vllm_flash_attn_version": 3, "_descale": lambda *_: None}
    metadata = Unset(num_actual_tokens=TOKENS, query_start_loc=torch.tensor([0, 6]), causal=True)
    ((values, base),) = run_forward(flash_attn.FlashAttentionImpl, own, metadata)
    assert torch.equal(values, LSE) and base == math.e and asked == [True, False]


@pytest.mark.parametrize("kernel", ["TRTLLM_GEN", "wrapper", "XQA"])
def test_flashinfer_gives_it_in_base_two_but_for_xqa(kernel, monkeypatch):
    from vllm.v1.attention.backends import flashinfer as backend
    from vllm.v1.kv_cache_layout import KVCacheLayout

    asked, wrapper_class = [], backend.BatchDecodeWithPagedKVCacheWrapper
    for owner, name in (
        (backend, "trtllm_batch_decode_with_kv_cache"),
        (backend, "flashinfer_xqa_batch_decode_with_kv_cache"),
        (wrapper_class, "run"),
    ):
        monkeypatch.setattr(
            owner, name, stand_in_for(getattr(owner, name), "return_lse", LSE, asked)
        )
    monkeypatch.setattr(backend, "_get_trtllm_workspace_buffer", lambda: torch.zeros(1))
    patch_backend_for_lse("FLASHINFER")

    if kernel == "wrapper":
        decode = backend.FIDecode(wrapper=object.__new__(wrapper_class))
        vars(decode.wrapper).update(_window_left=None, _logits_soft_cap=0.0, _sm_scale=0.5)
    else:
        decode = backend.FlashInferTrtllmAPIDecode(
            kernel=backend.FlashInferDecodeKernel[kernel],
            block_tables=torch.ones(2, 1),
            seq_lens=torch.ones(2),
            max_seq_len=9,
            q_len_per_req=3,
        )
    counts = {"num_decodes": 2, "num_decode_tokens": TOKENS, "num_prefill_tokens": 0}
    metadata = Unset(decode=decode, kv_cache_layout=KVCacheLayout.LBHNC, **counts)
    own = {"maybe_quant_query": lambda query, *_: query}
    own |= dict.fromkeys(("get_q_scale", "get_bmm1_scale", "get_xqa_bmm1_scale"), lambda *_: 1.0)
    found = run_forward(backend.FlashInferImpl, own, metadata)
    if kernel == "XQA":
        assert not found and asked == [False, False]
    else:
        assert found == [(LSE, 2.0)] and asked == [True, False]
