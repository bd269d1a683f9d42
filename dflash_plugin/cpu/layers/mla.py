"""MLA (DeepSeek, Kimi). Every row, a prompt's too, attends to the cached latent vectors."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import QueryLenSupport
from vllm.v1.attention.backend import CommonAttentionMetadata, MLAAttentionImpl

from dflash_kernels.fp8 import FP8
from dflash_plugin.cpu.layers.attention import PagedBackend, PagedBuilder, quantize
from dflash_plugin.cpu.native.attention import paged_attention, write_cache
from dflash_plugin.engine.compat.layers import scales_of


@dataclass
class CpuMLAMetadata:
    """vLLM's layer sends what these call decodes to `forward_mqa`."""

    decode: CommonAttentionMetadata
    query_start_loc: torch.Tensor
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0


class CpuMLABuilder(PagedBuilder):
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = False  # As FlashAttention's and FlashMLA's.

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        rows = batch.num_actual_tokens
        return CpuMLAMetadata(batch, batch.query_start_loc, rows, rows, batch.num_reqs)


class CpuMLAImpl(MLAAttentionImpl):
    can_return_lse_for_decode = True

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_lora_rank: int,
        sliding_window: int | None,
        **_: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self._rank = kv_lora_rank
        self._window = sliding_window or 0

    def do_kv_cache_update(
        self,
        latent: torch.Tensor,
        rotary: torch.Tensor,
        cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        cache_dtype: str,
        scale: torch.Tensor,
        *_: Any,
    ) -> None:
        if not cache.numel():
            return
        latent, rotary = latent[:, None], rotary.view(len(latent), 1, -1)
        if cache_dtype.startswith("fp8"):
            latent, rotary = quantize(latent, scale), quantize(rotary, scale)
        write_cache(cache[:, None], latent, rotary, slot_mapping)

    def forward_mqa(
        self, q: Any, cache: torch.Tensor, metadata: CpuMLAMetadata, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        query, batch = torch.cat(q, -1) if isinstance(q, tuple) else q, metadata.decode
        out = layer.W_UV.new_empty(*query.shape[:2], self._rank)
        lse = torch.empty(query.shape[:2], dtype=torch.float32)
        scales = None
        if cache.dtype == FP8:
            scales = scales_of(layer)
            scales = scales._replace(value=scales.key)  # A latent is its own value.
        paged_attention(
            out=out,
            query=query,
            cache=cache[:, None],
            block_table=batch.block_table_tensor,
            starts=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            scale=self.scale,
            window=self._window,
            scales=scales,
            value_offset=0,
            lse=lse,
        )
        return out, lse


class CpuMLABackend(PagedBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return CpuMLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return CpuMLABuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True
