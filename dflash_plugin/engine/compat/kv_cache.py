"""Where layers keep their keys and values."""

from collections.abc import Sequence

from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.kv_cache_interface import KVCacheConfig

# These keep [blocks, heads, block size, key and value], which our kernels read and write.
_KNOWN_BACKENDS = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN"}
FP8_CACHES = ("fp8", "fp8_e4m3")


def has_known_layout(layer: Attention) -> bool:
    return layer.attn_backend.get_name() in _KNOWN_BACKENDS and layer.head_size_v == layer.head_size


def has_plain_cache(layer: Attention) -> bool:
    return has_known_layout(layer) and layer.kv_cache_torch_dtype == layer.dtype


def has_fp8_cache(layer: Attention | MLAAttention) -> bool:
    """In e4m3, with scales that are the layer's and not each token's."""
    return layer.kv_cache_dtype in FP8_CACHES


def groups_of(layer_names: Sequence[str], config: KVCacheConfig) -> list[int]:
    by_name = {
        name: i for i, group in enumerate(config.kv_cache_groups) for name in group.layer_names
    }
    return [by_name[name] for name in layer_names]
