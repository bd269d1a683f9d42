"""Gated DeltaNet layers (Qwen3.5 and later), in the state layout of vLLM's GPU kernels.

This stands in for vLLM's own code: prompts, and chains without `one_state`. Such a chain keeps a
recurrent state for each row and a widened window, and the next step starts from the accepted row's.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import _resolve_layer_name

from dflash_plugin.cpu.native.delta_rule import delta_rule


class _Sequence(NamedTuple):
    rows: torch.Tensor
    state_indices: torch.Tensor  # One for each row if it is verified, else one.
    accepted: int  # Rows accepted in the step before; 0 if there is no state yet.
    is_verified: bool


def _sequences(batch: Any) -> Iterator[_Sequence]:
    if batch.num_spec_decodes:
        starts = batch.spec_query_start_loc.tolist()
        for i in range(batch.num_spec_decodes):
            rows = batch.spec_token_indx[starts[i] : starts[i + 1]]
            yield _Sequence(
                rows, batch.spec_state_indices_tensor[i], int(batch.num_accepted_tokens[i]), True
            )
    if batch.num_prefills or batch.num_decodes:
        starts = batch.non_spec_query_start_loc.tolist()
        order = batch.non_spec_token_indx if batch.num_spec_decodes else torch.arange(starts[-1])
        for i, state_idx in enumerate(batch.non_spec_state_indices_tensor[:, None]):
            has_state = batch.has_initial_state is None or bool(batch.has_initial_state[i])
            yield _Sequence(order[starts[i] : starts[i + 1]], state_idx, int(has_state), False)


def dispatch(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, out: torch.Tensor, layer_name: Any
) -> None:
    """As the GPU's operator does, so that the engine changes a layer in one way on both."""
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    layer._forward_core(mixed_qkv, b, a, out)


def forward_core(
    layer: Any, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, out: torch.Tensor
) -> None:
    if (batch := (get_forward_context().attn_metadata or {}).get(layer.prefix)) is not None:
        run_batch(layer, batch, mixed_qkv, b, a, out)


def run_batch(
    layer: Any,
    batch: Any,
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    out: torch.Tensor,
) -> None:
    assert batch.checkpoint is None  # See `supply_gated_delta`.
    windows, states = layer.kv_cache[:2]
    windows = windows.mT if is_conv_state_dim_first() else windows  # [states, rows, channels]
    kernel = layer.conv1d.weight.flatten(1).float()
    past = kernel.shape[1] - 1
    decays = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    rates = b.float().sigmoid()
    for rows, state_indices, accepted, is_verified in _sequences(batch):
        if not len(rows) or state_indices[0] <= 0:  # Padding, or an idle rank's dummy.
            continue
        window = windows[state_indices[0]]
        before = (
            window[accepted - 1 : accepted - 1 + past]
            if accepted
            else torch.zeros_like(window[:past])
        )
        inputs = torch.cat([before.to(mixed_qkv.dtype), mixed_qkv[rows]])
        kept = inputs[1:] if is_verified else inputs[-past:]
        window[: len(kept)] = kept
        mixed = F.silu((inputs.float().unfold(0, past + 1, 1) * kernel).sum(-1))
        first_state = int(state_indices[accepted - 1]) if accepted else -1
        out[rows] = delta_rule(
            mixed, decays[rows], rates[rows], states, first_state, state_indices, is_verified
        ).to(out.dtype)
