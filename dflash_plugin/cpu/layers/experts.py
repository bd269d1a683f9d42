"""A mixture of experts on packed weights."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from dflash_plugin.cpu.native.fixed_point import pack
from dflash_plugin.cpu.native.layers import silu_and_mul


class PackedExperts:
    """Takes the place of `apply` on vLLM's CPU experts, which also ignore expert parallelism."""

    def __init__(self, layer: torch.nn.Module) -> None:
        gated: Any = layer.w13_weight
        down: Any = layer.w2_weight
        if layer.activation != MoEActivation.SILU or getattr(layer, "w13_bias", None) is not None:
            raise ValueError(
                "The CPU platform's experts use SiLU and no bias. Serve this model on a GPU."
            )
        self._experts = [(pack(a), pack(b)) for a, b in zip(gated, down, strict=True)]
        for weight in (gated, down):  # vLLM reads their shapes, and nothing more.
            weight.data = weight.new_zeros(weight.shape[2]).expand(weight.shape)

    def __call__(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        local = (
            topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        )
        total = torch.zeros(output.shape, dtype=torch.float32)
        for expert in local.unique().tolist():
            if expert >= 0:
                rows, choices = (local == expert).nonzero(as_tuple=True)
                gated, down = self._experts[expert]
                result = down(silu_and_mul(gated(hidden_states[rows]))).float()
                if not apply_router_weight_on_input:
                    result *= topk_weights[rows, choices, None]
                total.index_add_(0, rows, result)
        output.copy_(total)
