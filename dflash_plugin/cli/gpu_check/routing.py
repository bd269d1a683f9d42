"""Experts for a model with random weights, whose router would send most rows to the same few."""

import os
from functools import cache

import torch
from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
    RoutingSimulator,
    RoutingStrategy,
)

_NAME = "independent_rows"
_MAX_ROWS = 1 << 16


@cache
def _draw(
    experts: int, top_k: int, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = torch.rand(
        _MAX_ROWS, experts, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    ids = scores.topk(top_k).indices.to(device, dtype)
    return torch.full(ids.shape, 1 / top_k, dtype=torch.float32, device=device), ids


class IndependentRows(RoutingStrategy):
    """Each row's experts are drawn once. Drawing in each layer would add to the step's time."""

    def route_tokens(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        top_k: int,
        indices_type: torch.dtype | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, experts = router_logits.shape
        weights, ids = _draw(experts, top_k, indices_type or torch.int32, router_logits.device)
        return weights[:rows], ids[:rows].clone()  # vLLM may overwrite those of padding.


def register() -> None:
    RoutingSimulator.register_strategy(_NAME, IndependentRows())
    os.environ["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] = _NAME
