"""Makes the target's attention layers honour the tree's mask, on top of their own backend."""

from functools import cache
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionType,
    CommonAttentionMetadata,
    subclass_attention_backend,
)
from vllm.v1.worker.gpu.input_batch import InputBatch

from dflash_kernels.lay_out_tree import lay_out_tree
from dflash_kernels.move_path import move_path
from dflash_kernels.paged import PagedCaches
from dflash_kernels.tree_attention import tree_attention
from dflash_plugin.drafting.trees import Trees
from dflash_plugin.engine.cache_groups import groups_of, has_plain_cache
from dflash_plugin.engine.config import is_recurrent


def reason_for_chains(config: VllmConfig, layers: dict[str, Any]) -> str | None:
    """Why no request to this target may have a tree. One unmasked layer would corrupt the text."""
    model, parallel = config.model_config, config.parallel_config
    reasons = {
        "the target has recurrent layers": is_recurrent(model),
        "the target has latent attention (MLA)": model.use_mla,
        "the target has two-sided attention": model.is_mm_prefix_lm
        or model.rswa_window is not None,
        "a KV connector would save rows before they are moved": config.kv_transfer_config
        is not None,
        "micro-batching is on": parallel.use_ubatching,
        "batch-sharded sampling is on": parallel.enable_batch_sharded_sampling,
        "per-token outputs are exported": config.aux_output_config.enabled,
        "KV sharing's fast prefill is on": config.cache_config.kv_sharing_fast_prefill,
    }
    for name, layer in layers.items():
        is_plain = (
            type(layer) is Attention
            and layer.attn_type == AttentionType.DECODER
            and has_plain_cache(layer)
            and layer.dtype == model.dtype
            and getattr(layer.impl, "alibi_slopes", None) is None
            and getattr(layer.impl, "chunk_lookback", -1) == -1
        )
        reasons[f"the tree kernel cannot serve {name}'s kind of attention or cache"] = not is_plain
    return next((reason for reason, holds in reasons.items() if holds), None)


@cache
def _sharing_its_batch(backend: Any) -> type:
    """`backend`, with a builder that also hands the batch's common metadata to its layers."""

    class Builder(backend.get_builder_cls()):  # type: ignore[misc]
        def build(
            self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
        ) -> Any:
            layers = self.vllm_config.compilation_config.static_forward_context
            for name in self.layer_names:
                if isinstance(forward := layers[name].impl.forward, _MaskedForward):
                    forward.batch = common_attn_metadata
            return super().build(common_prefix_len, common_attn_metadata, *args, **kwargs)

    return subclass_attention_backend("Tree", backend, Builder)


class _MaskedForward:
    """Takes the place of one layer's `impl.forward`."""

    batch: CommonAttentionMetadata

    def __init__(self, layer: Attention, visible: torch.Tensor, positions: torch.Tensor) -> None:
        self._stock, self._visible, self._positions = layer.impl.forward, visible, positions

    def __call__(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        **fusions: Any,
    ) -> torch.Tensor:
        longest = 0 if attn_metadata is None else self.batch.max_query_len
        if not 1 < longest <= self._visible.shape[1]:  # Prompts, or no trees at all.
            self._stock(layer, query, key, value, kv_cache, attn_metadata, output=output, **fusions)
        if longest > 1:
            batch, impl = self.batch, layer.impl
            tree_attention(
                output, query, kv_cache, batch.block_table_tensor, batch.query_start_loc,
                batch.seq_lens, self._positions, self._visible, getattr(impl, "sinks", None),
                impl.scale, layer.sliding_window or 0, impl.logits_soft_cap or 0.0,
            )  # fmt: skip
        return output


class TreeAttention:
    def __init__(self, layers: list[Attention], trees: Trees, positions: torch.Tensor) -> None:
        self._trees = trees
        self._owners = [layer for layer in layers if layer.kv_sharing_target_layer_name is None]
        # Dummy runs do not lay it out, and any mask will do for them.
        self._visible = positions.new_ones((len(positions), trees.nodes + 1), dtype=torch.uint8)
        for layer in layers:
            layer.attn_backend = _sharing_its_batch(layer.attn_backend)
            layer.impl.forward = _MaskedForward(layer, self._visible, positions)

    def bind_caches(self, cache_config: Any) -> None:
        tensors = [layer.kv_cache for layer in self._owners]
        self._caches = PagedCaches(tensors, groups_of(self._owners, cache_config))

    def lay_out(self, batch: InputBatch, prompt_lens: torch.Tensor) -> None:
        """Call once slots are mapped, since it replaces the positions that they come from."""
        lay_out_tree(
            self._visible, batch.positions, batch.query_start_loc, batch.seq_lens,
            batch.idx_mapping, prompt_lens, self._trees.parents,
        )  # fmt: skip

    def commit(self, batch: InputBatch, slots: torch.Tensor, num_emitted: torch.Tensor) -> None:
        move_path(
            self._caches,
            slots,
            batch.query_start_loc,
            batch.idx_mapping,
            num_emitted,
            self._trees.paths,
        )
