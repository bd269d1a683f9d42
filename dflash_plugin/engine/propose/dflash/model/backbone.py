"""The draft's transformer. Its submodules are named as the checkpoint's tensors are."""

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import get_act_and_mul_fn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from dflash_plugin.checkpoint.spec import DraftSpec, Layer
from dflash_plugin.engine.config.resolved import draft_of, options_of
from dflash_plugin.engine.propose.dflash.model.dflash2 import BlockConv, Selector
from dflash_plugin.engine.propose.dflash.model.gqa import GQADraftAttention
from dflash_plugin.engine.propose.dflash.model.mla import MLADraftAttention
from dflash_plugin.engine.propose.dflash.model.rotary import make_rotary


class GatedMLP(nn.Module):
    def __init__(self, config: VllmConfig, spec: DraftSpec, prefix: str) -> None:
        super().__init__()
        shared = {"bias": False, "quant_config": config.quant_config, "return_bias": False}
        self.gate_up_proj = MergedColumnParallelLinear(
            spec.hidden_size,
            [spec.intermediate_size] * 2,
            **shared,
            prefix=f"{prefix}.gate_up_proj",
        )
        self.down_proj = RowParallelLinear(
            spec.intermediate_size, spec.hidden_size, **shared, prefix=f"{prefix}.down_proj"
        )
        self.activation = get_act_and_mul_fn(spec.activation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.activation(self.gate_up_proj(x)))


class DraftLayer(nn.Module):
    def __init__(
        self,
        config: VllmConfig,
        spec: DraftSpec,
        layer: Layer,
        rotary: RotaryEmbedding,
        prefix: str,
    ) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.eps)
        attention = MLADraftAttention if spec.mla else GQADraftAttention
        self.self_attn = attention(config, spec, layer, rotary, f"{prefix}.self_attn")
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.eps)
        self.mlp = GatedMLP(config, spec, f"{prefix}.mlp")
        self.attention_conv, self.mlp_conv = (
            BlockConv(config, spec.hidden_size, spec.dflash2, f"{prefix}.{name}")
            if spec.dflash2
            else None
            for name in ("attention_conv", "mlp_conv")
        )

    @staticmethod
    def _within(
        conv: BlockConv | None, sublayer: nn.Module, x: torch.Tensor, *more: torch.Tensor
    ) -> torch.Tensor:
        if conv is None:
            return sublayer(x, *more)
        deltas = conv.deltas(x)
        return conv(sublayer(conv(x, deltas, 0), *more), deltas, 1)

    def forward(
        self, x: torch.Tensor, residual: torch.Tensor | None, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if residual is None:
            x, residual = self.input_layernorm(x), x
        else:
            x, residual = self.input_layernorm(x, residual)
        x = self._within(self.attention_conv, self.self_attn, x, positions)
        x, summed = self.post_attention_layernorm(x, residual)
        return self._within(self.mlp_conv, self.mlp, x), summed


@support_torch_compile
class Backbone(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, first_layer: int, prefix: str = "") -> None:
        """vLLM tells layers apart by their numbers, so ours follow the target's."""
        super().__init__()
        spec = draft_of(vllm_config.speculative_config)
        layers = spec.with_window(options_of(vllm_config.speculative_config).draft_window).layers
        target = vllm_config.model_config
        block = vllm_config.speculative_config.speculator_config.num_query_tokens
        rotary = make_rotary(spec, target.max_model_len + block)
        self.layers = nn.ModuleList(
            DraftLayer(vllm_config, spec, layer, rotary, f"{prefix}.layers.{index}")
            for index, layer in enumerate(layers, first_layer)
        )
        self.norm = RMSNorm(spec.hidden_size, spec.eps)
        self.fc = ReplicatedLinear(
            len(spec.aux_layer_ids or ()) * spec.aux_hidden_size,
            spec.hidden_size,
            bias=False,
            return_bias=False,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.fc",
        )
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.eps)
        self.candidate_selector: Selector | None = None
        if spec.dflash2:
            self.candidate_selector = Selector(
                spec.hidden_size,
                target.get_vocab_size(),
                spec.dflash2,
                f"{prefix}.candidate_selector",
            )

    def forward(self, embeddings: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x, residual = embeddings, None
        for layer in self.layers:
            x, residual = layer(x, residual, positions)
        return self.norm(x, residual)[0]
