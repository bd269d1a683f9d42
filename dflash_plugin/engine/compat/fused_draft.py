"""vLLM's kernels that fuse a DFlash draft's norm, rotary and cache write. It has them from 0.36."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models import qwen3_dflash
from vllm.utils.torch_utils import _encode_layer_name


def can_fuse(
    attn: Attention, rotary: RotaryEmbedding, q_norm: RMSNorm, k_norm: RMSNorm, value_scale: float
) -> bool:
    """What vLLM's own draft would answer for such a layer."""
    ask = getattr(qwen3_dflash.DFlashQwen3Attention, "can_fuse_qknorm_rope_kv_insert", None)
    layer = SimpleNamespace(
        attn=attn,
        rotary_emb=rotary,
        q_norm=q_norm,
        k_norm=k_norm,
        head_dim=attn.head_size,
        v_scale=None if value_scale == 1 else value_scale,
    )
    return ask is not None and ask(layer)


def norm_rotate_and_store(
    attn: Attention,
    rotary: RotaryEmbedding,
    q_norm: RMSNorm,
    k_norm: RMSNorm,
    qkv: torch.Tensor,
    positions: torch.Tensor,
) -> torch.Tensor:
    """Returns the query. Remove this when vLLM's `Attention` offers the kernel to any model."""
    return torch.ops.vllm.dflash_qknorm_rope_kv_insert(
        qkv,
        q_norm.weight,
        k_norm.weight,
        rotary.cos_sin_cache,
        positions,
        attn.num_heads * attn.head_size,
        q_norm.variance_epsilon,
        _encode_layer_name(attn.layer_name),
    )


def make_context_writer() -> Callable[..., None]:
    """Only where `can_fuse` holds. One launch serves all the layers, also with an fp8 cache."""
    return qwen3_dflash.ContextKVWriter()
