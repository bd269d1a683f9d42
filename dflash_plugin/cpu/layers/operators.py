"""What vLLM's code expects of its CPU extension, and of a real Triton backend."""

from functools import cache

import torch

from dflash_plugin.cpu.native import layers
from dflash_plugin.engine.compat.patch import Patch

_HAS_KERNELS = "vLLM's wheel has kernels for the CPU"
_GATED_DELTA = (
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention."
)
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
    cause = "On a processor that has them, vLLM would pack weights for kernels that the wheel lacks"
    for target in ("torch.cpu._is_amx_tile_supported", "torch.cpu._is_avx512_bf16_supported"):
        Patch(target, cause, until=_HAS_KERNELS).replace(lambda: False)


def supply_device_functions() -> None:
    from vllm.triton_utils import tl, tldevice

    Patch(
        "triton.language.extra.libdevice.log1p",
        cause="vLLM needs it to verify sampled drafts",
        until="Triton's interpreter has libdevice",
    ).replace(lambda x: tl.log(1 + x.to(tl.float64)).to(x.dtype), on=tldevice)
    Patch(
        "torch.accelerator.current_device_index",
        cause="Mooncake's connector asks for it on any platform",
        until="it asks the platform",
    ).replace(lambda: 0)


def supply_gated_delta(model: torch.nn.Module) -> None:
    """Call after loading: a model that needs this operator defines it as it is built."""
    if not hasattr(torch.ops.vllm, "cpu_gdn_attention_core"):
        return
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    from dflash_plugin.cpu.layers import gdn

    Patch(
        _GATED_DELTA + "_forward_core",
        cause="vLLM's own needs its CPU extension, and another state layout than a GPU's",
        until=_HAS_KERNELS,
    ).replace(gdn.forward_core)
    _vllm.impl("cpu_gdn_attention_core", gdn.dispatch, "CPU", allow_override=True)
    alignment = Patch(
        _GATED_DELTA + "_checkpoint_alignment",
        cause="vLLM's CPU kernel leaves a state in the middle of a prompt, and ours does not",
        until=_HAS_KERNELS,
    )
    for layer in model.modules():
        if isinstance(layer, QwenGatedDeltaNetAttention):
            alignment.replace(None, on=layer)
