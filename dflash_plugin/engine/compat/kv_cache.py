"""Where layers keep their keys and values."""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig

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


def count_request_bytes(config: VllmConfig, layers: dict[str, KVCacheLayerConfig]) -> int:
    """The least cache that vLLM accepts: one request's at full length.

    Remove this when vLLM's planner has a public function for it.
    """
    from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
    from vllm.v1.core.kv_cache_planning import (
        _max_memory_usage_bytes_from_groups,
        get_global_kv_cache_groups,
    )

    groups = get_global_kv_cache_groups(config, [layers])
    return _max_memory_usage_bytes_from_groups(get_kv_cache_config_builder(config), config, groups)


def groups_of(layer_names: Sequence[str], config: KVCacheConfig) -> list[int]:
    by_name = {
        name: i for i, group in enumerate(config.kv_cache_groups) for name in group.layer_names
    }
    return [by_name[name] for name in layer_names]
