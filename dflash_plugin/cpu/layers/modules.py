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

from dflash_plugin.cpu.native import layers
from dflash_plugin.cpu.native.fixed_point import pack
from dflash_plugin.cpu.replay import tape
from dflash_plugin.engine.compat.patch import Patch
from dflash_plugin.engine.propose.dflash.model.dflash2 import convolve_blocks

_native = partial(
    Patch,
    cause="Without vLLM's CPU extension this runs as slow PyTorch, or not at all",
    until="vLLM's wheel has kernels for the CPU",
)
_LINEAR = _native("vllm.model_executor.layers.vocab_parallel_embedding.ParallelLMHead.cpu_linear")
_CUSTOM_OP = _native("vllm.model_executor.custom_op.CustomOp._forward_method")
_EXPERTS = _native(
    "vllm.model_executor.layers.fused_moe.modular_kernel.FusedMoEExpertsModular.apply"
)
_CONVOLVE = _native("vllm.model_executor.models.qwen3_dflash2.DFlashGroupedConv._convolve")
_ATTENTION_FORWARD = _native("transformers.models.llama.modeling_llama.LlamaAttention.forward")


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
        _ATTENTION_FORWARD.replace(MethodType(own, attention), on=attention)


def _convolve(module: Any, x: torch.Tensor, deltas: torch.Tensor, side: int) -> torch.Tensor:
    """vLLM's own DFlash2 has a fused kernel for this on a GPU, so it gets one here."""
    return convolve_blocks(x, module.base_kernel[side], deltas, module.block_size)


def _computes_as(module: nn.Module, layer: Any) -> bool:
    return isinstance(module, layer) and type(module).forward_native is layer.forward_native


def _pack_on_first_use(head: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    """Whether an embedding table also serves as a head shows only then."""
    with tape.paused():
        _LINEAR.replace(pack(weight), on=head)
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
            from dflash_plugin.cpu.layers.experts import PackedExperts

            _EXPERTS.replace(PackedExperts(module), on=kernel.fused_experts)
            found = True
    return found


def make_native(model: nn.Module, frees_weights: bool) -> bool:
    """Whether it has packed any weight."""
    has_packed = False
    module: Any
    for name, module in model.named_modules():
        if _is_packable(module):
            has_packed = True
            _LINEAR.replace(pack(module.weight), on=module)
            # Models read the weights of routers and of MLA's projections directly.
            is_read_directly = name.endswith(("gate", "router", "kv_b_proj"))
            if frees_weights and not is_read_directly:
                module.weight.data = module.weight.new_empty(0)
        elif isinstance(module, VocabParallelEmbedding):
            if type(module.quant_method) is UnquantizedEmbeddingMethod:
                _LINEAR.replace(partial(_pack_on_first_use, module), on=module)
        elif _computes_as(module, RMSNorm) and module.variance_size_override is None:
            _CUSTOM_OP.replace(partial(_norm, module), on=module)
        elif _computes_as(module, SiluAndMul):
            _CUSTOM_OP.replace(layers.silu_and_mul, on=module)
        elif _computes_as(module, RotaryEmbedding):
            _CUSTOM_OP.replace(partial(_rotate, module), on=module)
        elif type(module).__name__ == "LlamaAttention":
            _rotate_natively_in(module)
        elif type(module).__name__ == "DFlashGroupedConv":
            _CONVOLVE.replace(partial(_convolve, module), on=module)
    return has_packed
