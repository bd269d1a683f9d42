"""Makes the CPU's attention behave as a GPU's backends do."""

from types import SimpleNamespace

import torch


def use_fp8_scales(monkeypatch):
    """As a checkpoint's scales for each head, with a query that the layer quantizes."""
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    from dflash_plugin.cpu.layers.attention import PagedImpl
    from dflash_plugin.cpu.layers.mla import CpuMLAImpl
    from dflash_plugin.cpu.worker import CpuWorker

    load_model = CpuWorker.load_model

    def load_with_scales(worker, **arguments):
        load_model(worker, **arguments)
        for layer in worker.model_runner.get_model().modules():
            if isinstance(layer, Attention | MLAAttention):
                by_head = 1 + torch.arange(layer.num_kv_heads)
                layer._q_scale.fill_(0.3)
                layer._k_scale, layer._v_scale = 0.2 * by_head, 0.7 / by_head

    monkeypatch.setattr(CpuWorker, "load_model", load_with_scales)
    for impl in (PagedImpl, CpuMLAImpl):
        monkeypatch.setattr(impl, "supports_quant_query_input", True)


def allow_an_e5m2_cache(monkeypatch):
    """The CPU stores e4m3 under that name. The adapters see only the name."""
    from dflash_plugin.cpu.layers.attention import PagedBackend

    allowed = [*PagedBackend.supported_kv_cache_dtypes, "fp8_e5m2"]
    monkeypatch.setattr(PagedBackend, "supported_kv_cache_dtypes", allowed)


def _triton_mla(impl, query, cache, metadata, layer):
    from vllm.v1.attention.backends.mla.triton_mla import TritonMLAImpl

    own = SimpleNamespace(
        kv_lora_rank=layer.kv_lora_rank,
        scale=impl.scale,
        decode_sliding_window=layer.sliding_window,
        dcp_world_size=1,
        _sm_count=1,
    )
    return TritonMLAImpl.forward_mqa(own, query, cache, metadata, layer)


def use_mla_of_one_width(monkeypatch, interprets=False):
    """As FlashMLA and Triton MLA, by vLLM's own split. With `interprets`, decodes run the latter.

    The rest stands for a prompt's path, which takes each length from the host's upper bound.
    """
    from vllm.model_executor.layers.attention.mla_attention import QueryLenSupport
    from vllm.v1.attention.backends.utils import split_decodes_and_prefills

    from dflash_plugin.cpu.layers.mla import CpuMLABuilder, CpuMLAImpl

    build, attend = CpuMLABuilder.build, CpuMLAImpl.forward_mqa

    def split_and_build(builder, common_prefix_len, common_attn_metadata, fast_build=False):
        batch = common_attn_metadata
        widest = builder.vllm_config.num_speculative_tokens + 1
        num_decodes, num_prompts, rows, _ = split_decodes_and_prefills(batch, widest, True)
        if num_prompts:
            lengths = batch.seq_lens_cpu_upper_bound.clone()
            lengths[:num_decodes] = batch.seq_lens[:num_decodes]
            batch = batch.replace(seq_lens=lengths)
        metadata = build(builder, common_prefix_len, batch, fast_build)
        decode = SimpleNamespace(
            block_table=batch.block_table_tensor[:num_decodes],
            seq_lens=batch.seq_lens[:num_decodes],
        )
        metadata.uniform = SimpleNamespace(
            decode=decode, rows=rows, max_seq_len=1, causal=batch.causal
        )
        return metadata

    def attend_on_triton(impl, query, cache, metadata, layer):
        out, lse = attend(impl, query, cache, metadata, layer)
        if rows := metadata.uniform.rows:
            query = torch.cat(query, -1) if isinstance(query, tuple) else query
            out[:rows], lse[:rows] = _triton_mla(impl, query[:rows], cache, metadata.uniform, layer)
        return out, lse

    monkeypatch.setattr(CpuMLABuilder, "query_len_support", QueryLenSupport.UNIFORM)
    monkeypatch.setattr(CpuMLABuilder, "build", split_and_build)
    if interprets:
        monkeypatch.setattr(CpuMLABuilder, "supports_non_causal_multi_token_decode", True)
        monkeypatch.setattr(CpuMLAImpl, "forward_mqa", attend_on_triton)
