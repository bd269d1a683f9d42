"""The kinds of layer that a target has, and what they keep for a request."""

from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, Field

from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.fields import Section

_ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2}
_MAMBA_KEYS = ("ssm_state_size", "mamba_d_state", "state_size", "hybrid_override_pattern")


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
class Geometry:
    has_experts: bool
    has_attention_residuals: bool
    is_sparse: bool
    is_recurrent: bool
    attention_layers: int
    kv_heads: int
    head_size: int
    mla_head_size: int | None
    recurrence: Recurrence | None  # Also None for recurrent layers of another kind.

    def count_cached_values(self, ranks: int) -> int:
        """For one token in one attention layer, on each tensor-parallel rank."""
        return self.mla_head_size or 2 * max(self.kv_heads // ranks, 1) * self.head_size


class _Kda(Section):
    kda_layers: list[int]
    num_heads: int
    head_dim: int
    short_conv_kernel_size: int


class _Keys(Section):
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int = Field(ge=1)
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    experts: int = Field(
        0, validation_alias=AliasChoices("num_experts", "n_routed_experts", "num_local_experts")
    )
    kv_lora_rank: int | None = None
    qk_rope_head_dim: int = 0
    index_topk: int | None = None
    attn_res_block_size: int | None = None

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


def read_geometry(raw: dict[str, Any]) -> Geometry | None:
    """From a language model's config. None if it has other names for its sizes."""
    try:
        keys = _Keys.read(raw, "the target's config")
    except DraftError:
        return None
    recurrence = _recurrence(keys)
    return Geometry(
        has_experts=keys.experts > 0,
        has_attention_residuals=bool(keys.attn_res_block_size),
        is_sparse=keys.index_topk is not None or "dsa_config" in keys.other_keys,
        is_recurrent=recurrence is not None or any(key in keys.other_keys for key in _MAMBA_KEYS),
        attention_layers=keys.num_hidden_layers - (recurrence.layers if recurrence else 0),
        kv_heads=keys.num_key_value_heads or keys.num_attention_heads,
        head_size=keys.head_dim or keys.hidden_size // keys.num_attention_heads,
        mla_head_size=keys.kv_lora_rank + keys.qk_rope_head_dim if keys.kv_lora_rank else None,
        recurrence=recurrence,
    )
