"""Ordinary attention, whose cache holds a key and a value for each KV head."""

from collections.abc import Sequence
from functools import cached_property

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader.weight_utils import make_attention_sink

from dflash_kernels.dflash.store_context import store_context
from dflash_kernels.paged import PagedCaches
from dflash_plugin.checkpoint.spec import DraftSpec, Layer
from dflash_plugin.engine.compat.fused_draft import (
    can_fuse,
    make_context_writer,
    norm_rotate_and_store,
)
from dflash_plugin.engine.compat.kv_cache import has_fp8_cache, has_plain_cache
from dflash_plugin.engine.propose.dflash.model.attention import ContextStore, DraftAttention


class GQADraftAttention(DraftAttention):
    attn: Attention

    def __init__(
        self,
        config: VllmConfig,
        spec: DraftSpec,
        layer: Layer,
        rotary: RotaryEmbedding,
        prefix: str,
    ) -> None:
        super().__init__(layer, rotary)
        self.head_size = spec.head_size
        self.value_scale = spec.value_scale
        shared = {"bias": spec.bias, "quant_config": config.quant_config, "return_bias": False}
        self.qkv_proj = QKVParallelLinear(
            spec.hidden_size,
            spec.head_size,
            spec.heads,
            spec.kv_heads,
            **shared,
            prefix=f"{prefix}.qkv_proj",
        )
        self.o_proj = RowParallelLinear(
            spec.heads * spec.head_size, spec.hidden_size, **shared, prefix=f"{prefix}.o_proj"
        )
        self.heads, self.kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        self.q_norm = RMSNorm(spec.head_size, spec.eps)
        self.k_norm = RMSNorm(spec.head_size, spec.eps)
        self.attention_sink_bias = make_attention_sink(self.heads) if spec.sinks else None
        self.attn = Attention(
            self.heads,
            spec.head_size,
            spec.softmax_scale,
            self.kv_heads,
            cache_config=config.cache_config,
            quant_config=config.quant_config,
            per_layer_sliding_window=layer.window,
            sinks=self.attention_sink_bias,
            prefix=f"{prefix}.attn",
        )
        self.is_fused = can_fuse(self.attn, rotary, self.q_norm, self.k_norm, spec.value_scale)

    @property
    @override
    def takes_blocks(self) -> bool:
        return self.causal or self.attn.attn_backend.supports_non_causal()

    def forward(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv_proj(x)
        if self.is_fused:
            q = norm_rotate_and_store(
                self.attn, self.rotary_emb, self.q_norm, self.k_norm, qkv, positions
            )
            return self.o_proj(self.attn(q, None, None))
        heads = qkv.unflatten(1, (-1, self.head_size))
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
        q, k = self.rotary_emb(positions, self.q_norm(q).flatten(1), self.k_norm(k).flatten(1))
        v = v if self.value_scale == 1 else v * self.value_scale
        return self.o_proj(self.attn(q, k, v.flatten(1)))


class GQAStore(ContextStore):
    def __init__(self, spec: DraftSpec, attentions: Sequence[GQADraftAttention]) -> None:
        query_width = attentions[0].heads * spec.head_size
        super().__init__(spec, [attention.qkv_proj for attention in attentions], query_width)
        self._attentions = list(attentions)
        self._key_norms = torch.empty(len(attentions), spec.head_size)

    @override
    def gather_weights(self) -> None:
        super().gather_weights()
        self._key_norms.copy_(torch.stack([a.k_norm.weight for a in self._attentions]))

    @override
    def bind(self, groups: Sequence[int]) -> None:
        super().bind(groups)
        vars(self).pop("_caches", None)
        rotary = self._attentions[0].rotary_emb
        is_vllms_case = (
            all(each.is_fused and has_fp8_cache(each.attn) for each in self._attentions)
            and len(set(groups)) == 1
            and rotary.rotary_dim == self._spec.head_size
            and rotary.cos_sin_cache.dtype == torch.bfloat16
        )
        self._write_fp8 = make_context_writer() if is_vllms_case else None

    @cached_property
    def _caches(self) -> PagedCaches | None:
        """A quantized cache is the backend's to write."""
        layers = [attention.attn for attention in self._attentions]
        if not all(map(has_plain_cache, layers)):
            return None
        return PagedCaches([layer.kv_cache for layer in layers], self._groups)

    @override
    def store(self, projected: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor) -> None:
        projected = projected.unflatten(2, (2, -1, self._spec.head_size))
        cos_sin = self._attentions[0].rotary_emb.cos_sin_cache
        if self._write_fp8:
            layers = [attention.attn for attention in self._attentions]
            own_slots = slots[self._groups[0], : len(projected)]
            self._write_fp8(
                layers, projected, self._key_norms, positions, cos_sin, own_slots, self._spec.eps
            )
            return
        store_context(
            kv=projected,
            key_norms=self._key_norms,
            cos_sin=cos_sin,
            positions=positions,
            slot_mapping=slots,
            caches=self._caches,
            eps=self._spec.eps,
            value_scale=self._spec.value_scale,
            neox=self._spec.neox,
        )
        if self._caches is not None:
            return
        for index, group in enumerate(self._groups):
            layer = self._attentions[index].attn
            keys, values = projected[:, index].unbind(1)
            own_slots = slots[group, : len(projected)]
            layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, own_slots)
