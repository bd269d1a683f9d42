"""What a pair takes on one tensor-parallel rank, by its configs, before vLLM pads its blocks."""

import math
from dataclasses import dataclass

from dflash_plugin.checkpoint.geometry import Geometry, Recurrence, item_size
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.tensors import required_shapes

_SHARDED = ("mlp.", "q_proj", "q_b_proj", "kv_b_proj", "o_proj", "lm_head")
_BY_KV_HEAD = ("k_proj", "v_proj")


@dataclass(frozen=True)
class CacheCost:
    """In bytes."""

    per_token: int
    per_request: int = 0  # Of the layers with a window, once that is full.
    per_sliding_token: int = 0  # Of those layers. They also hold the chunks that are in flight.

    def of_request(self, tokens: int, in_flight_tokens: int) -> int:
        sliding = self.per_request + in_flight_tokens * self.per_sliding_token
        return tokens * self.per_token + min(sliding, tokens * self.per_sliding_token)


def count_weight_bytes(draft: DraftSpec, ranks: int, dtype: str | None) -> int:
    """Unquantized, and without the tables that it shares with the target."""
    values = 0.0
    for name, shape in required_shapes(draft).items():
        if any(part in name for part in _BY_KV_HEAD):
            values += math.prod(shape) / min(ranks, draft.kv_heads)
        elif any(part in name for part in _SHARDED):
            copies = 2 if "kv_b_proj" in name else 1  # vLLM also keeps it absorbed, by head.
            values += copies * math.prod(shape) / ranks
        else:
            values += math.prod(shape)
    # The context's projections are kept a second time, joined for all layers.
    values += len(draft.layers) * draft.count_cached_values(ranks) * draft.hidden_size
    return round(values * item_size(dtype))


def draft_cache_cost(draft: DraftSpec, ranks: int, cache_dtype: str | None) -> CacheCost:
    entry = draft.count_cached_values(ranks) * item_size(cache_dtype)
    windows = [layer.window for layer in draft.layers if layer.window]
    return CacheCost(
        entry * (len(draft.layers) - len(windows)), entry * sum(windows), entry * len(windows)
    )


def target_cache_cost(target: Geometry, ranks: int, cache_dtype: str | None) -> CacheCost:
    per_token = per_request = per_sliding_token = 0
    for cache in target.caches:
        entry = cache.count_values(ranks) * item_size(cache_dtype) + cache.index_bytes
        if cache.window:
            per_request += entry * cache.window
            per_sliding_token += entry
        else:
            per_token += entry // cache.tokens_per_entry
    return CacheCost(per_token, per_request, per_sliding_token)


def count_state_bytes(
    layers: Recurrence, ranks: int, dtype: str | None, num_spec_tokens: int
) -> int:
    """For a request. Each draft token adds a state, and lengthens the convolution's window."""
    state = layers.state_values * item_size(layers.state_dtype or dtype)
    history = layers.channels * (layers.history + num_spec_tokens) * item_size(dtype)
    return (1 + num_spec_tokens) * layers.layers * (state + history) // ranks
