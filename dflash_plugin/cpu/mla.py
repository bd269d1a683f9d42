"""Latent attention (DeepSeek, Kimi). Every row, a prompt's too, attends to the latent cache."""

from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata, MLAAttentionImpl

from dflash_plugin.cpu.attention import PagedBackend, PagedBuilder
from dflash_plugin.cpu.native.attention import paged_attention, write_cache


class LatentMetadata(NamedTuple):
    """vLLM's layer sends what these call decodes to `forward_mqa`."""

    decode: CommonAttentionMetadata
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0


class LatentBuilder(PagedBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        return LatentMetadata(
            batch, batch.num_actual_tokens, batch.num_actual_tokens, batch.num_reqs
        )


class LatentImpl(MLAAttentionImpl):
    def __init__(
        self, *, num_heads: int, head_size: int, scale: float, kv_lora_rank: int, **_: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self._rank = kv_lora_rank

    def do_kv_cache_update(
        self,
        latent: torch.Tensor,
        rotary: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
        *_: Any,
    ) -> None:
        if cache.numel():
            write_cache(cache[:, None], latent[:, None], rotary.view(len(latent), 1, -1), slots)

    def forward_mqa(
        self, q: tuple[torch.Tensor, ...], cache: torch.Tensor, metadata: LatentMetadata, layer: Any
    ) -> tuple[torch.Tensor, None]:
        query, batch = torch.cat(q, -1), metadata.decode
        out = query.new_empty(*query.shape[:2], self._rank)
        paged_attention(
            out, query, cache[:, None], batch.block_table_tensor, batch.query_start_loc,
            batch.seq_lens, scale=self.scale, value_offset=0,
        )  # fmt: skip
        return out, None


class LatentBackend(PagedBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


class NoPrefillBackend:
    """vLLM's layer builds one of these, and calls it only for rows that are not decodes."""

    def __init__(self, **_: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "CPU"
