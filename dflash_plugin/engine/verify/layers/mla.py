"""Trees on MLA: the backend's own kernel reads the context, and ours the tree.

All heads share one wide key, so a tree's rows make this attention compute-bound, where a tuned
kernel is hard to match. `merge_tree` has the method.
"""

import math
from collections.abc import Sequence
from functools import cache, partial, wraps
from inspect import unwrap
from typing import Any

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonMetadata,
    QueryLenSupport,
)
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    CommonAttentionMetadata,
    subclass_attention_backend,
)
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_kernels.attention.merge_tree import merge_tree
from dflash_kernels.fp8 import Scales
from dflash_plugin.engine.compat.kv_cache import has_fp8_cache
from dflash_plugin.engine.compat.layers import (
    make_flashinfer_return_lse,
    replace_mla_attention,
    scales_of,
)
from dflash_plugin.engine.compat.patch import add_fields, set_fields
from dflash_plugin.engine.verify.layer_probe import LayerProbe
from dflash_plugin.engine.verify.layers import mla_padding
from dflash_plugin.engine.verify.layers.kv_compaction import PagedLayers
from dflash_plugin.engine.verify.layers.mla_padding import Decode, Decoded, Query
from dflash_plugin.engine.verify.tree_batch import TreeBatch


class _MergedDecode:
    """Takes the place of one layer's `impl.forward_mqa`."""

    def __init__(self, layer: MLAAttention, tree: TreeBatch) -> None:
        self.original = layer.impl.forward_mqa
        self.original_backend = layer.attn_backend
        self.tree = tree

    def __call__(
        self, query: Query, cache: torch.Tensor, metadata: MLACommonMetadata, layer: MLAAttention
    ) -> Decoded:
        batch: CommonAttentionMetadata = metadata.true_batch
        trees = self.tree.trees_in(batch)
        if not trees.may_branch:
            return self.original(query, cache, metadata, layer)

        impl = layer.impl
        set_fields(impl, need_to_return_lse_for_decode=True)
        out, lse = self.original(query, cache, metadata, layer)
        set_fields(impl, need_to_return_lse_for_decode=False)
        if not isinstance(query, tuple):
            query = (query[..., : layer.kv_lora_rank], query[..., layer.kv_lora_rank :])
        scales = scales_of(layer) if has_fp8_cache(layer) else None
        merge_tree(
            out=out,
            lse=lse,
            query=query[0],
            query_rotary=query[1],
            cache=cache[:, None],
            value_offset=0,  # A latent is its own value.
            block_table=batch.block_table_tensor,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens[: metadata.num_decodes],
            tree_mask=self.tree.tree_mask,
            sinks=None,
            scales=scales and Scales(scales.query, scales.key, value=scales.key),
            scale=impl.scale,
            softcap=0.0,
            lse_base=math.e if impl.lse_base_on_e else 2.0,
            max_rows=trees.max_rows,
        )
        return out, None


@cache
def _tree_backend(backend: type[AttentionBackend]) -> type[AttentionBackend]:
    """`backend`, with a builder that hides each tree's nodes from its kernel."""

    class Builder(backend.get_builder_cls()):  # type: ignore[misc]
        def __init__(
            self,
            kv_cache_spec: KVCacheSpec,
            layer_names: list[str],
            vllm_config: VllmConfig,
            device: torch.device,
            **options: Any,
        ) -> None:
            super().__init__(kv_cache_spec, layer_names, vllm_config, device, **options)
            self._layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]

        @override
        def build(
            self,
            common_prefix_len: int,
            common_attn_metadata: CommonAttentionMetadata,
            fast_build: bool = False,
        ) -> MLACommonMetadata:
            batch = common_attn_metadata
            decode = unwrap(self._layer.impl.forward_mqa)
            if not isinstance(decode, _MergedDecode):
                return super().build(common_prefix_len, batch, fast_build)
            lengths = decode.tree.lengths_for_backend(batch.seq_lens, is_split=True)
            metadata = super().build(common_prefix_len, batch.replace(seq_lens=lengths), fast_build)
            add_fields(metadata, true_batch=batch)
            return metadata

    return subclass_attention_backend("Tree", backend, Builder)


def _reason_for_chains(layer: MLAAttention) -> str | None:
    backend, impl = layer.attn_backend.get_name(), layer.impl
    if impl.is_sparse:
        return "the target has sparse MLA"
    if type(layer) is not MLAAttention or layer.sliding_window is not None or layer.use_shardq:
        return f"{layer.layer_name} has a kind of MLA that has no tree kernel"
    if not impl.can_return_lse_for_decode:
        return f"the MLA backend {backend} cannot return its log-sum-exp"
    if mla_padding.query_len_support_of(layer) == QueryLenSupport.SINGLE_ONLY:
        return f"the MLA backend {backend} decodes only one row for each request"
    if layer.kv_cache_dtype not in ("auto", "bfloat16", "float16") and not has_fp8_cache(layer):
        return f"the tree kernel cannot read a KV cache in {layer.kv_cache_dtype}"
    return None


class MLALayers(PagedLayers):
    def __init__(self, layers: Sequence[MLAAttention], tree: TreeBatch) -> None:
        super().__init__(layers, tree)
        self._decodes: dict[MLAAttention, _MergedDecode] = {}

    @staticmethod
    def serves(layer: AttentionLayerBase) -> bool:
        return isinstance(layer, MLAAttention)

    def unsupported(self, config: VllmConfig) -> str | None:
        return next(filter(None, map(_reason_for_chains, self._layers)), None)

    def prepare(self, runner: GPUModelRunner) -> None:
        for layer in self._layers:
            if layer.attn_backend.get_name() == "FLASHINFER_MLA":
                make_flashinfer_return_lse(layer)
                mla_padding.pad_rows(layer)
            self._decodes[layer] = _MergedDecode(layer, self._tree)

    def warm_up(self, runner: GPUModelRunner) -> None:
        """There is one route, and the check of trees compiles its one kernel."""

    def attach(self) -> None:
        for layer, decode in self._decodes.items():
            replace_mla_attention(layer, _tree_backend(decode.original_backend), decode)

    def detach(self) -> None:
        for layer, decode in self._decodes.items():
            replace_mla_attention(layer, decode.original_backend, decode.original)

    def watch(self, probe: LayerProbe, slot_mapping: torch.Tensor) -> None:
        def watched(decode: Decode) -> Decode:
            @wraps(decode, updated=())
            def run(
                query: Query, cache: torch.Tensor, metadata: MLACommonMetadata, layer: MLAAttention
            ) -> Decoded:
                inputs = query[::-1] if isinstance(query, tuple) else [query]  # Rotary part first.
                entries = self._entries(layer.layer_name, slot_mapping, probe.num_rows)
                attend = partial(decode, query, cache, metadata, layer)
                return probe.run(layer.layer_name, inputs, entries, lambda: attend()[0]), None

            return run

        for layer in self._layers:
            replace_mla_attention(layer, layer.attn_backend, watched(layer.impl.forward_mqa))
