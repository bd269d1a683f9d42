"""What vLLM's code expects of its CPU extension, and of a real Triton backend."""

from functools import cache

import torch

from dflash_plugin.cpu.native import layers

_extension = torch.library.Library("_C", "FRAGMENT")
_vllm = torch.library.Library("vllm", "FRAGMENT")


def _rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> None:
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    out.copy_(layers.rms_norm(x, weight, eps))


def _keep_layout(weight: torch.Tensor, out: torch.Tensor, isa: str) -> None:
    out.copy_(weight)


@cache
def supply_extension() -> None:
    operators = {
        "init_cpu_memory_env(int[] nodes) -> ()": lambda nodes: None,  # Ranks are not bound.
        "rms_norm(Tensor(a!) out, Tensor x, Tensor? weight, float eps) -> ()": _rms_norm,
        "rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, "
        "Tensor cos_sin, bool neox) -> ()": layers.rotate,
        "prepack_moe_weight(Tensor weight, Tensor(a!) out, str isa) -> ()": _keep_layout,
    }
    for schema, function in operators.items():
        name = schema.partition("(")[0]
        if not hasattr(torch.ops._C, name):  # With a GPU present, the CUDA extension defines some.
            _extension.define(schema)
        _extension.impl(
            name, function, "CPU" if "Tensor" in schema else "CompositeExplicitAutograd"
        )


def hide_bfloat16_units() -> None:
    """On a processor that has them, vLLM would pack weights for kernels that the wheel lacks."""
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False


def supply_device_functions() -> None:
    """Triton's interpreter lacks libdevice, whose log1p vLLM needs to verify sampled drafts."""
    from vllm.triton_utils import tl, tldevice

    tldevice.log1p = lambda x: tl.log(1 + x.to(tl.float64)).to(x.dtype)


def supply_gated_delta() -> None:
    """Call after loading: a model that needs this operator defines it as it is built."""
    if hasattr(torch.ops.vllm, "cpu_gdn_attention_core"):
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn

        from dflash_plugin.cpu import gated_delta

        qwen_gdn_linear_attn.QwenGatedDeltaNetAttention._forward_core = gated_delta.forward_core
        _vllm.impl("cpu_gdn_attention_core", gated_delta.dispatch, "CPU", allow_override=True)
