"""Gives a loaded model's layers their native code."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from dflash_plugin.cpu import tape
from dflash_plugin.cpu.native import layers
from dflash_plugin.cpu.native.fixed_point import pack
from dflash_plugin.engine.draft.model.dflash2 import convolve_blocks


def _norm(module: RMSNorm, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    return layers.rms_norm(x, module.weight, module.variance_epsilon, residual)


def _rotate(
    module: RotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    layers.rotate(
        positions, query, key, module.head_size, module.cos_sin_cache, module.is_neox_style
    )
    return query, key


def _rotate_both(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    cos, sin = cos.contiguous(), sin.contiguous()
    return layers.rotate_halves(query, cos, sin), layers.rotate_halves(key, cos, sin)


def _rotate_natively_in(attention: Any) -> None:
    """vLLM runs Llama on transformers' code, where rotary is a function and not a layer."""
    forward = getattr(attention.forward, "__func__", None)
    if forward is not None and "apply_rotary_pos_emb" in forward.__code__.co_names:
        names = {**forward.__globals__, "apply_rotary_pos_emb": _rotate_both}
        own = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
        attention.forward = MethodType(own, attention)


def _convolve(module: Any, x: torch.Tensor, deltas: torch.Tensor, side: int) -> torch.Tensor:
    """vLLM's own DFlash2 has a fused kernel for this on a GPU, so it gets one here."""
    return convolve_blocks(x, module.base_kernel[side], deltas, module.block_size)


def _computes_as(module: nn.Module, layer: Any) -> bool:
    return isinstance(module, layer) and type(module).forward_native is layer.forward_native


def _pack_on_first_use(head: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    """Whether an embedding table also serves as a head shows only then."""
    with tape.paused():
        head.cpu_linear = pack(weight)
    return head.cpu_linear(x, weight, bias)


def _is_packable(module: Any) -> bool:
    return (
        isinstance(module, LinearBase)
        and type(module.quant_method) is UnquantizedLinearMethod
        and module.weight.dim() == 2
        and module.weight.numel() > 0
    )


def pack_experts(model: nn.Module) -> bool:
    """Whether it has any."""
    found = False
    module: Any
    for module in model.modules():
        if hasattr(module, "w13_weight") and (
            kernel := getattr(module.quant_method, "moe_kernel", None)
        ):
            from dflash_plugin.cpu.experts import PackedExperts

            kernel.fused_experts.apply, found = PackedExperts(module), True
    return found


def make_native(model: nn.Module, frees_weights: bool) -> None:
    module: Any
    for name, module in model.named_modules():
        if _is_packable(module):
            module.cpu_linear = pack(module.weight)
            # Models read routers' and latent projections' weights directly.
            is_read_directly = name.endswith(("gate", "router", "kv_b_proj"))
            if frees_weights and not is_read_directly:
                module.weight.data = module.weight.new_empty(0)
        elif isinstance(module, VocabParallelEmbedding):
            if type(module.quant_method) is UnquantizedEmbeddingMethod:
                module.cpu_linear = partial(_pack_on_first_use, module)
        elif _computes_as(module, RMSNorm) and module.variance_size_override is None:
            module._forward_method = partial(_norm, module)
        elif _computes_as(module, SiluAndMul):
            module._forward_method = layers.silu_and_mul
        elif _computes_as(module, RotaryEmbedding):
            module._forward_method = partial(_rotate, module)
        elif type(module).__name__ == "LlamaAttention":
            _rotate_natively_in(module)
        elif type(module).__name__ == "DFlashGroupedConv":
            module._convolve = partial(_convolve, module)
