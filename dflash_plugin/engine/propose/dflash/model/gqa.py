"""Ordinary attention, whose cache holds a key and a value for each KV head."""

from collections.abc import Sequence
from functools import cached_property

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader.weight_utils import make_attention_sink

from dflash_kernels.dflash.store_context import store_context
from dflash_kernels.paged import PagedCaches
from dflash_plugin.checkpoint.spec import DraftSpec, Layer
from dflash_plugin.engine.compat.kv_cache import has_plain_cache
from dflash_plugin.engine.propose.dflash.model.attention import (
    ContextStore,
    DraftAttention,
    are_unquantized,
)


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

    @property
    @override
    def takes_blocks(self) -> bool:
        return self.causal or self.attn.attn_backend.supports_non_causal()

    def forward(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        heads = self.qkv_proj(x).unflatten(1, (-1, self.head_size))
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
        q, k = self.rotary_emb(positions, self.q_norm(q).flatten(1), self.k_norm(k).flatten(1))
        v = v if self.value_scale == 1 else v * self.value_scale
        return self.o_proj(self.attn(q, k, v.flatten(1)))


class GQAStore(ContextStore):
    def __init__(self, spec: DraftSpec, attentions: Sequence[GQADraftAttention]) -> None:
        super().__init__()
        self._spec = spec
        self._attentions = list(attentions)
        self._query_width = attentions[0].heads * spec.head_size
        self._key_norms = torch.empty(len(attentions), spec.head_size)
        self.joined_proj = None
        if are_unquantized([attention.qkv_proj for attention in attentions]):
            width = len(attentions) * 2 * attentions[0].kv_heads * spec.head_size
            self.joined_proj = ReplicatedLinear(
                spec.hidden_size, width, spec.bias, return_bias=False, prefix="context_proj"
            )

    @override
    def gather_weights(self) -> None:
        self._key_norms.copy_(torch.stack([a.k_norm.weight for a in self._attentions]))
        if self.joined_proj is not None:
            for name, joined in self.joined_proj.named_parameters():
                parts = [getattr(a.qkv_proj, name)[self._query_width :] for a in self._attentions]
                joined.copy_(torch.cat(parts))

    @override
    def bind(self, groups: Sequence[int]) -> None:
        self._groups = groups
        vars(self).pop("_caches", None)

    @cached_property
    def _caches(self) -> PagedCaches | None:
        """A quantized cache is the backend's to write."""
        layers = [attention.attn for attention in self._attentions]
        if not all(map(has_plain_cache, layers)):
            return None
        return PagedCaches([layer.kv_cache for layer in layers], self._groups)

    @override
    def project(self, context: torch.Tensor) -> torch.Tensor:
        """[tokens, layers, 2, KV heads, head size], before norm and rotary."""
        if self.joined_proj is not None:
            kv = self.joined_proj(context)
        else:
            parts = [a.qkv_proj(context)[:, self._query_width :] for a in self._attentions]
            kv = torch.cat(parts, 1)
        return kv.view(len(context), len(self._attentions), 2, -1, self._spec.head_size)

    @override
    def store(
        self, projected: torch.Tensor, positions: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        store_context(
            kv=projected,
            key_norms=self._key_norms,
            cos_sin=self._attentions[0].rotary_emb.cos_sin_cache,
            positions=positions,
            slot_mapping=slot_mapping,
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
            own_slots = slot_mapping[group, : len(projected)]
            layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, own_slots)
