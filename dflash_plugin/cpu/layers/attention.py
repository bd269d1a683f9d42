"""The attention backend. It stays native under the interpreter, standing for FlashAttention."""

import math
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from dflash_kernels.fp8 import FP8
from dflash_plugin.cpu.native.attention import paged_attention, write_cache
from dflash_plugin.engine.compat.layers import scales_of
from dflash_plugin.engine.compat.lse import LogSumExp, wanted_lse


def quantize(rows: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, size], with one scale or one for each head."""
    limit = torch.finfo(FP8).max
    return (rows.float() / scale.view(-1, 1)).clamp(-limit, limit).to(FP8)


class PagedBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    holds_buffers_only = True  # So metadata that was built for one step serves the next.
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._capacity = self.vllm_config.scheduler_config.max_num_seqs

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        # A GPU's builders would overrun their buffers, so this holds their callers to the limit.
        assert common_attn_metadata.num_reqs <= self._capacity
        return common_attn_metadata

    def update_draft_decode_metadata(self, metadata: CommonAttentionMetadata) -> None:
        """It holds nothing that is derived from its buffers."""


class PagedImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise ValueError("The CPU platform has no ALiBi attention. Serve this model on a GPU.")
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.logits_soft_cap, self.sinks = scale, logits_soft_cap, sinks
        self.kv_cache_dtype, self._window = kv_cache_dtype, sliding_window or 0
        self._is_fp8 = kv_cache_dtype.startswith("fp8")

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self._is_fp8:
            key, value = quantize(key, layer._k_scale), quantize(value, layer._v_scale)
        write_cache(kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if (batch := attn_metadata) is None:
            return output.zero_()
        lse = None
        if (found := wanted_lse.get()) is not None:
            lse = torch.empty(query.shape[:2], dtype=torch.float32)
            found.append(LogSumExp(lse, math.e))
        paged_attention(
            out=output,
            query=query,
            cache=kv_cache.view(FP8) if self._is_fp8 else kv_cache,
            block_table=batch.block_table_tensor,
            starts=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            sinks=self.sinks,
            scale=self.scale,
            window=self._window,
            softcap=self.logits_soft_cap or 0.0,
            causal=batch.causal,
            scales=scales_of(layer) if self._is_fp8 else None,
            lse=lse,
        )
        return output


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type:
        return PagedImpl

    @staticmethod
    def get_builder_cls() -> type:
        return PagedBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC, KVCacheLayout.BLHNC)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
