"""Pads a batch's decoding requests to one query length, for the MLA kernels that need that.

vLLM sends a request of any other length down its prefill path. That path has no tree mask, and
under asynchronous scheduling it overrates the context of a request whose drafts were cut.

Padding goes before a request's rows. The causal mask ends at its last row, so no real row changes.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonMetadata,
    QueryLenSupport,
)
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    CommonAttentionMetadata,
    subclass_attention_backend,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from dflash_kernels.fp8 import as_bytes
from dflash_plugin.engine.compat.layers import replace_mla_attention
from dflash_plugin.engine.compat.patch import add_fields, set_fields

Query = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # Whole, or its latent and rotary parts.
Decoded = tuple[torch.Tensor, torch.Tensor | None]  # With the log-sum-exp, if that was asked for.
Decode = Callable[[Query, torch.Tensor, MLACommonMetadata, MLAAttention], Decoded]


class _Padding(NamedTuple):
    metadata: MLACommonMetadata  # Of the padded batch.
    sources: torch.Tensor  # [padded rows]: the real row that each one repeats
    places: torch.Tensor  # [real rows]: where each one is among the padded


def _pad_query_lens(counts: np.ndarray, query_len: int) -> np.ndarray:
    """vLLM orders requests of up to `query_len` rows first. One with none is graph padding."""
    is_short = (counts > 0) & (counts <= query_len)
    return np.where(is_short, counts.max(initial=0, where=is_short), counts)


def _padded(batch: CommonAttentionMetadata, counts: np.ndarray) -> CommonAttentionMetadata:
    starts = np.pad(counts.cumsum(dtype=np.int32), (1, 0))
    return batch.replace(
        query_start_loc=async_tensor_h2d(starts, device=batch.seq_lens.device),
        query_start_loc_cpu=torch.from_numpy(starts),
        num_actual_tokens=int(starts[-1]),
    )


def _map_rows(counts: np.ndarray, padded_lens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`sources` and `places`. Padding repeats the real row that follows it."""
    places = np.arange(counts.sum()) + np.repeat(np.cumsum(padded_lens - counts), counts)
    return np.searchsorted(places, np.arange(padded_lens.sum())), places


@cache
def _padded_backend(backend: type[AttentionBackend]) -> type[AttentionBackend]:
    class Builder(backend.get_builder_cls()):  # type: ignore[misc]
        query_len_support = QueryLenSupport.UNIFORM

        @classmethod
        @override
        def get_cudagraph_support(
            cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
        ) -> AttentionCGSupport:
            original = super().get_cudagraph_support(vllm_config, kv_cache_spec)
            is_any_batch = original == AttentionCGSupport.ALWAYS
            return AttentionCGSupport.UNIFORM_BATCH if is_any_batch else original

        @override
        def build(
            self,
            common_prefix_len: int,
            common_attn_metadata: CommonAttentionMetadata,
            fast_build: bool = False,
        ) -> MLACommonMetadata:
            batch = common_attn_metadata
            counts = np.diff(batch.query_start_loc_cpu.numpy())
            padded_lens = _pad_query_lens(counts, self.vllm_config.num_speculative_tokens + 1)
            if np.array_equal(counts, padded_lens):
                return super().build(common_prefix_len, batch, fast_build)

            padded = super().build(common_prefix_len, _padded(batch, padded_lens), fast_build)
            sources, places = _map_rows(
                counts[: padded.num_decodes], padded_lens[: padded.num_decodes]
            )
            metadata = copy.copy(padded)
            set_fields(
                metadata,
                query_start_loc=batch.query_start_loc,
                num_actual_tokens=batch.num_actual_tokens,
                num_decode_tokens=len(places),
            )
            padding = _Padding(
                metadata=padded,
                sources=async_tensor_h2d(sources, device=self.device),
                places=async_tensor_h2d(places, device=self.device),
            )
            add_fields(metadata, padding=padding)
            return metadata

    return subclass_attention_backend("Even", backend, Builder)


def _select(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return as_bytes(tensor).index_select(0, rows).view(tensor.dtype)


class _PaddedDecode:
    """Takes the place of one layer's `impl.forward_mqa`."""

    def __init__(self, original: Decode) -> None:
        self._original = original

    def __call__(
        self, query: Query, cache: torch.Tensor, metadata: MLACommonMetadata, layer: MLAAttention
    ) -> Decoded:
        padding: _Padding | None = getattr(metadata, "padding", None)
        if padding is None:
            return self._original(query, cache, metadata, layer)
        if isinstance(query, tuple):
            query = torch.cat(query, -1)
        out, lse = self._original(_select(query, padding.sources), cache, padding.metadata, layer)
        if lse is not None and layer.impl.need_to_return_lse_for_decode:
            return _select(out, padding.places), _select(lse, padding.places)
        return _select(out, padding.places), None


def query_len_support_of(layer: MLAAttention) -> QueryLenSupport:
    builder = layer.attn_backend.get_builder_cls()
    return getattr(builder, "query_len_support", QueryLenSupport.SINGLE_ONLY)


def needs_uniform_batch(layer: AttentionLayerBase) -> bool:
    is_dense_mla = type(layer) is MLAAttention and not layer.impl.is_sparse
    return is_dense_mla and query_len_support_of(layer) == QueryLenSupport.UNIFORM


def pad_rows(layer: MLAAttention) -> None:
    """From now on, for trees and chains alike."""
    decode = _PaddedDecode(layer.impl.forward_mqa)
    replace_mla_attention(layer, _padded_backend(layer.attn_backend), decode)
