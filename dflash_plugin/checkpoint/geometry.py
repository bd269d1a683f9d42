"""The kinds of layer that a target has, and what they keep for a request."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, Field

from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.fields import LayerCount, Section

_ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2}
_MAMBA_KEYS = ("ssm_state_size", "mamba_d_state", "state_size")
_INDEX_SCALE_BYTES = 4  # Beside an indexer's key, which is in fp8.
_INDEXED_RATIO = 4  # DeepSeek-V4 has an indexer in the layers that compress this much.


def item_size(dtype: str | None) -> int:
    """Of weights, or of a KV cache."""
    return 1 if str(dtype).startswith("fp8") else _ITEM_SIZES.get(str(dtype), 2)


@dataclass(frozen=True)
class Recurrence:
    """A request's state in the layers of Gated DeltaNet or KDA, before ranks share it."""

    layers: int
    state_values: int  # In each layer.
    state_dtype: str | None  # None for the model's.
    channels: int  # Of the convolution,
    history: int  # which keeps this many tokens.


@dataclass(frozen=True)
class LayerCache:
    """What one attention layer keeps."""

    kv_heads: int
    head_values: int  # For each head: a key and a value, or MLA's latent.
    window: int | None = None
    tokens_per_entry: int = 1
    index_bytes: int = 0  # Of a sparse layer's indexer, for each entry.

    def count_values(self, ranks: int) -> int:
        """Of one entry, on each tensor-parallel rank."""
        return max(self.kv_heads // ranks, 1) * self.head_values


@dataclass(frozen=True)
class Geometry:
    has_experts: bool
    has_attention_residuals: bool
    is_sparse: bool
    is_recurrent: bool
    is_mla: bool
    caches: tuple[LayerCache, ...]
    recurrence: Recurrence | None  # Also None for recurrent layers of another kind.


class _Kda(Section):
    kda_layers: list[int]
    num_heads: int
    head_dim: int
    short_conv_kernel_size: int


class _Keys(Section):
    hidden_size: int
    num_hidden_layers: LayerCount
    num_attention_heads: int = Field(ge=1)
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    experts: int = Field(
        0, validation_alias=AliasChoices("num_experts", "n_routed_experts", "num_local_experts")
    )
    kv_lora_rank: int | None = None
    qk_rope_head_dim: int = 0
    index_topk: int | None = None
    index_head_dim: int = 128
    attn_res_block_size: int | None = None
    v_head_dim: int | None = None

    sliding_window: int | None = None
    use_sliding_window: bool = True
    sliding_window_pattern: int | str | None = None  # Gemma 3: every so-many-th layer is full.
    hybrid_layer_pattern: list[int] | None = None  # MiMo: 1 slides.
    swa_num_key_value_heads: int | None = None
    compress_ratios: list[int] | None = None  # DeepSeek-V4.
    hybrid_override_pattern: str | None = None  # Nemotron: * attends.
    # Gemma 4's full layers, as its checkpoints and as transformers state them.
    global_head_dim: int | None = None
    num_global_key_value_heads: int | None = None
    per_layer_config: dict[int, dict[str, Any]] = Field(default_factory=dict)
    num_kv_shared_layers: int = 0

    linear_attn_config: _Kda | None = None
    layer_types: list[str] | None = None
    full_attention_interval: int = Field(4, ge=1)
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0
    linear_conv_kernel_dim: int = 4
    mamba_ssm_dtype: str | None = None


def _recurrence(keys: _Keys) -> Recurrence | None:
    if kda := keys.linear_attn_config:
        return Recurrence(
            layers=len(kda.kda_layers),
            state_values=kda.num_heads * kda.head_dim**2,
            state_dtype="float32",
            channels=3 * kda.num_heads * kda.head_dim,
            history=kda.short_conv_kernel_size - 1,
        )
    if not keys.linear_num_value_heads:
        return None
    layers = keys.num_hidden_layers - keys.num_hidden_layers // keys.full_attention_interval
    values = keys.linear_num_value_heads * keys.linear_value_head_dim
    return Recurrence(
        layers=keys.layer_types.count("linear_attention") if keys.layer_types else layers,
        state_values=values * keys.linear_key_head_dim,
        state_dtype=keys.mamba_ssm_dtype,
        channels=2 * keys.linear_num_key_heads * keys.linear_key_head_dim + values,
        history=keys.linear_conv_kernel_dim - 1,
    )


def _attends(keys: _Keys, layer: int) -> bool:
    if kda := keys.linear_attn_config:
        return layer + 1 not in kda.kda_layers
    if keys.hybrid_override_pattern:
        return keys.hybrid_override_pattern[layer : layer + 1] == "*"
    if keys.layer_types:
        return not {"linear_attention", "mamba", "conv"} & {*keys.layer_types[layer : layer + 1]}
    return not keys.linear_num_value_heads or (layer + 1) % keys.full_attention_interval == 0


def _slides(keys: _Keys, layer: int) -> bool:
    if not (keys.sliding_window and keys.use_sliding_window):
        return False
    if keys.layer_types:
        return keys.layer_types[layer : layer + 1] == ["sliding_attention"]
    if keys.hybrid_layer_pattern:
        return keys.hybrid_layer_pattern[layer : layer + 1] == [1]
    pattern = keys.sliding_window_pattern
    return not (isinstance(pattern, int) and pattern and (layer + 1) % pattern == 0)


def _layer_cache(keys: _Keys, layer: int) -> LayerCache:
    window = keys.sliding_window if _slides(keys, layer) else None
    if keys.kv_lora_rank:
        index_bytes = keys.index_head_dim + _INDEX_SCALE_BYTES if keys.index_topk else 0
        return LayerCache(1, keys.kv_lora_rank + keys.qk_rope_head_dim, window, 1, index_bytes)
    heads = keys.swa_num_key_value_heads if window else keys.num_global_key_value_heads
    heads = heads or keys.num_key_value_heads or keys.num_attention_heads
    size = keys.head_dim if window else keys.global_head_dim or keys.head_dim
    own = keys.per_layer_config.get(layer, {})
    size = own.get("head_dim") or size or keys.hidden_size // keys.num_attention_heads
    return LayerCache(
        own.get("num_key_value_heads") or heads, size + (keys.v_head_dim or size), window
    )


def _caches(keys: _Keys) -> Iterator[LayerCache]:
    if keys.compress_ratios and keys.head_dim:  # A key is also the value.
        for ratio in keys.compress_ratios[: keys.num_hidden_layers]:
            yield LayerCache(1, keys.head_dim, keys.sliding_window)
            index_bytes = keys.index_head_dim + _INDEX_SCALE_BYTES if ratio == _INDEXED_RATIO else 0
            if ratio:
                yield LayerCache(1, keys.head_dim, None, ratio, index_bytes)
        return
    layers = range(keys.num_hidden_layers - keys.num_kv_shared_layers)
    yield from (_layer_cache(keys, layer) for layer in layers if _attends(keys, layer))


def read_geometry(raw: dict[str, Any]) -> Geometry | None:
    """From a language model's config. None if it has other names for its sizes."""
    try:
        keys = _Keys.read(raw, "the target's config")
    except DraftError:
        return None
    recurrence = _recurrence(keys)
    has_mamba = keys.hybrid_override_pattern or any(key in keys.other_keys for key in _MAMBA_KEYS)
    return Geometry(
        has_experts=keys.experts > 0,
        has_attention_residuals=bool(keys.attn_res_block_size),
        is_sparse=keys.index_topk is not None or "dsa_config" in keys.other_keys,
        is_recurrent=recurrence is not None or bool(has_mamba),
        is_mla=bool(keys.kv_lora_rank),
        caches=tuple(_caches(keys)),
        recurrence=recurrence,
    )
