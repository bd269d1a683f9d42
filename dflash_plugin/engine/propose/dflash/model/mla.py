"""MLA, whose cache holds one latent vector and one rotary key for all heads."""

from collections.abc import Sequence

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLAAttention, QueryLenSupport
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from dflash_plugin.checkpoint.spec import DraftSpec, Layer
from dflash_plugin.engine.compat.layers import fused_rms_norm, fused_rotary, write_latents
from dflash_plugin.engine.propose.dflash.model.attention import ContextStore, DraftAttention


class NoPrefillBackend:
    """vLLM's layer builds one of these, and calls it only for rows that are not decodes."""

    def __init__(self, **_: object) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "NONE"

    def clone(self) -> "NoPrefillBackend":
        return self

    def prepare_metadata(self, metadata: object) -> None:
        """vLLM also builds the target's batch for the draft's layers, which never read it."""


class MLADraftAttention(DraftAttention):
    attn: MLAAttention

    def __init__(
        self,
        config: VllmConfig,
        spec: DraftSpec,
        layer: Layer,
        rotary: RotaryEmbedding,
        prefix: str,
    ) -> None:
        super().__init__(layer, rotary)
        assert spec.mla is not None
        self.sizes = sizes = spec.mla
        self.rotary_size = spec.head_size
        self.heads = spec.heads // config.parallel_config.tensor_parallel_size
        hidden, rank = spec.hidden_size, sizes.kv_lora_rank
        queries = spec.heads * (sizes.qk_nope_head_dim + spec.head_size)
        expanded = spec.heads * (sizes.qk_nope_head_dim + sizes.v_head_dim)

        def linear(kind: type, inputs: int, outputs: int, name: str, bias: bool) -> LinearBase:
            shared = {"quant_config": config.quant_config, "return_bias": False}
            return kind(inputs, outputs, bias, **shared, prefix=f"{prefix}.{name}")

        if (narrow := sizes.q_lora_rank) is None:
            self.q_proj = linear(ColumnParallelLinear, hidden, queries, "q_proj", bias=False)
        else:
            self.q_a_proj = linear(ReplicatedLinear, hidden, narrow, "q_a_proj", spec.bias)
            self.q_a_layernorm = RMSNorm(narrow, spec.eps)
            self.q_b_proj = linear(ColumnParallelLinear, narrow, queries, "q_b_proj", bias=False)
        self.kv_a_proj_with_mqa = linear(
            ReplicatedLinear, hidden, rank + spec.head_size, "kv_a_proj_with_mqa", spec.bias
        )
        self.kv_a_layernorm = RMSNorm(rank, spec.eps)
        self.kv_b_proj = linear(ColumnParallelLinear, rank, expanded, "kv_b_proj", bias=False)
        values = spec.heads * sizes.v_head_dim
        self.o_proj = linear(RowParallelLinear, values, hidden, "o_proj", spec.bias)
        self.attn = MLAAttention(
            num_heads=self.heads,
            scale=spec.softmax_scale,
            qk_nope_head_dim=sizes.qk_nope_head_dim,
            qk_rope_head_dim=spec.head_size,
            v_head_dim=sizes.v_head_dim,
            q_lora_rank=sizes.q_lora_rank,
            kv_lora_rank=rank,
            kv_b_proj=self.kv_b_proj,
            cache_config=config.cache_config,
            quant_config=config.quant_config,
            prefix=f"{prefix}.attn",
            non_causal_multi_token_decode=not layer.causal,
            sliding_window=layer.window,
            prefill_backend_cls=NoPrefillBackend,  # vLLM would choose by the target's sizes.
        )

    @property
    @override
    def takes_blocks(self) -> bool:
        builder = self.attn.attn_backend.get_builder_cls()
        if not self.causal:
            return builder.supports_non_causal_multi_token_decode
        return builder.query_len_support != QueryLenSupport.SINGLE_ONLY

    def _project_queries(self, x: torch.Tensor) -> torch.Tensor:
        if self.sizes.q_lora_rank is None:
            return self.q_proj(x)
        return self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))

    def forward(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        sizes = self.sizes
        queries = self._project_queries(x).unflatten(1, (self.heads, -1))
        still, turning = queries.split([sizes.qk_nope_head_dim, self.rotary_size], 2)
        latent, key = self.kv_a_proj_with_mqa(x).split([sizes.kv_lora_rank, self.rotary_size], 1)
        turned, key = self.rotary_emb(positions, turning.flatten(1), key)
        mixed = self.attn(
            torch.cat([still, turned.unflatten(1, (self.heads, -1))], 2),
            self.kv_a_layernorm(latent.contiguous()),
            key[:, None],
            output_shape=(x.shape[0], self.heads * sizes.v_head_dim),
        )
        return self.o_proj(mixed)


class MLAStore(ContextStore):
    def __init__(self, spec: DraftSpec, attentions: Sequence[MLADraftAttention]) -> None:
        super().__init__(spec, [attention.kv_a_proj_with_mqa for attention in attentions], first=0)
        self._rank = attentions[0].sizes.kv_lora_rank
        self._attentions = list(attentions)

    @override
    def store(self, projected: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor) -> None:
        keys = projected[:, :, self._rank :].contiguous()
        fused_rotary(self._attentions[0].rotary_emb, positions, keys.flatten(1))
        for index, group in enumerate(self._groups):
            attention = self._attentions[index]
            norm = attention.kv_a_layernorm
            latents = projected[:, index, : self._rank]
            write_latents(
                layer=attention.attn,
                latents=fused_rms_norm(latents, norm.weight, norm.variance_epsilon),
                keys=keys[:, index, None],
                slot_mapping=slots[group, : len(projected)],
            )
