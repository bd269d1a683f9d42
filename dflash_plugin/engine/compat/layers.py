"""Patches to loaded attention layers, and the private names of vLLM's layers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from dflash_plugin.engine.compat.patch import Patch, add_fields, set_fields

if TYPE_CHECKING:
    from torch import Tensor, nn
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.v1.worker.utils import AttentionGroup

    from dflash_kernels.fp8 import Scales

_TAKES_MASKS = "attention backends take a mask for each request"
_MLA_TAKES_MASKS = "MLA backends take a mask, and any query length, for each request"
_BACKEND = Patch(
    "vllm.model_executor.layers.attention.Attention.attn_backend",
    cause="The tree kernel needs the batch that the backend's builder is given",
    until=_TAKES_MASKS,
)
_FORWARD = Patch(
    "vllm.v1.attention.backend.AttentionImpl.forward",
    cause="A node must see only its ancestors",
    until=_TAKES_MASKS,
)
_MLA_BACKEND = Patch(
    "vllm.model_executor.layers.attention.MLAAttention.attn_backend",
    cause="The backend's builder must hide a tree's nodes from its kernel, or pad the batch",
    until=_MLA_TAKES_MASKS,
)
_MLA_DECODE = Patch(
    "vllm.v1.attention.backend.MLAAttentionImpl.forward_mqa",
    cause="A node must see only its ancestors, and some kernels take only one query length",
    until=_MLA_TAKES_MASKS,
)
_FLASHINFER_MLA_KERNEL = Patch(
    "vllm.v1.attention.backends.mla.flashinfer_mla.trtllm_batch_decode_with_kv_cache_mla",
    cause="The base of its log-sum-exp depends on the kernel that was tuned, unless we name it",
    until="vLLM's own call returns the log-sum-exp",
)
_FLASHINFER_MLA_DECODE = Patch(
    "vllm.v1.attention.backends.mla.flashinfer_mla.FlashInferMLAImpl.forward_mqa",
    cause="vLLM sends several causal rows down the ragged path, which returns no log-sum-exp",
    until="vLLM's own call returns the log-sum-exp",
)
_PLANS_AHEAD = Patch(
    "vllm.v1.attention.backends.flash_attn.FlashAttentionMetadataBuilder.aot_schedule",
    cause="FlashAttention 3 plans with one window for all layers, the target's included",
    until="its builder plans with the window of its own layers",
)


def replace_attention(layer: Attention, backend: type, forward: Callable[..., Tensor]) -> None:
    """Whichever backend its model chose or hard-wired."""
    _BACKEND.replace(backend, on=layer)
    _FORWARD.replace(forward, on=layer.impl)


def replace_mla_attention(layer: MLAAttention, backend: type, decode: Callable) -> None:
    _MLA_BACKEND.replace(backend, on=layer)
    _MLA_DECODE.replace(decode, on=layer.impl)


def make_flashinfer_return_lse(layer: MLAAttention) -> None:
    """For a uniform batch, which is all that the layer may then be given.

    A batch that seems to have one row for each request takes the uniform path, at its true length.
    """
    from vllm.v1.attention.backends.mla.flashinfer_mla import trtllm_batch_decode_with_kv_cache_mla

    _FLASHINFER_MLA_KERNEL.replace(
        partial(trtllm_batch_decode_with_kv_cache_mla, return_lse_base="basee")
    )

    def decode(query: Any, kv_cache: Tensor, metadata: Any, own_layer: MLAAttention) -> Any:
        uniform = copy.copy(metadata)
        set_fields(
            uniform, num_decode_tokens=metadata.num_decodes, decode=copy.copy(metadata.decode)
        )
        set_fields(uniform.decode, max_query_len=1)
        return original(query, kv_cache, uniform, own_layer)

    original = _FLASHINFER_MLA_DECODE.replace(decode, on=layer.impl)


def stop_planning_ahead(group: AttentionGroup) -> None:
    if group.backend.get_name() in ("FLASH_ATTN", "FLASH_ATTN_DIFFKV"):
        _PLANS_AHEAD.replace(False, on=group.get_metadata_builder())


def leave_out_of_reloads(derived: nn.Module) -> None:
    """Its weights are made from others', so no checkpoint has them.

    Remove this when vLLM has a public way to leave a module out of a reload.
    """
    for module in derived.modules():
        add_fields(module, _skip_layerwise_reload=True)


def scales_of(layer: Attention | MLAAttention) -> Scales:
    """Of an fp8 cache. Remove this when they are public."""
    from dflash_kernels.fp8 import Scales

    scales = (layer._q_scale, layer._k_scale, layer._v_scale)
    return Scales(*(scale.view(-1).expand(layer.num_kv_heads) for scale in scales))


def fused_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Outside a compiled model, vLLM's `RMSNorm` is eight of PyTorch's kernels.

    Remove this when that layer uses its fused kernel wherever Inductor does not run.
    """
    from vllm import _custom_ops

    out = x.new_empty(x.shape)
    _custom_ops.rms_norm(out, x, weight, eps)
    return out


def fused_rotary(rotary: RotaryEmbedding, positions: Tensor, heads: Tensor) -> None:
    """In place, in one kernel. Remove this when `fused_rms_norm` goes."""
    from vllm import _custom_ops

    _custom_ops.rotary_embedding(
        positions, heads, None, rotary.head_size, rotary.cos_sin_cache, rotary.is_neox_style
    )


def write_latents(layer: MLAAttention, latents: Tensor, keys: Tensor, slot_mapping: Tensor) -> None:
    """In whatever format its cache has. Remove this when the layer's scale is public."""
    layer.update_kv_cache(
        kv_c_normed=latents,
        k_pe=keys,
        kv_cache=layer.kv_cache,
        slot_mapping=slot_mapping,
        attn_metadata=None,
        kv_cache_dtype=layer.kv_cache_dtype,
        k_scale=layer._k_scale,
    )
