"""Trees on ordinary attention over a paged cache, beside the layer's own backend."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, wraps
from typing import Any

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadata,
    AttentionType,
    CommonAttentionMetadata,
    subclass_attention_backend,
)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_kernels.attention.tree_attention import tree_attention
from dflash_kernels.fp8 import FP8
from dflash_plugin.engine.compat.kv_cache import has_fp8_cache, has_known_layout, has_plain_cache
from dflash_plugin.engine.compat.layers import replace_attention, scales_of
from dflash_plugin.engine.verify.layer_probe import LayerProbe
from dflash_plugin.engine.verify.layers.kv_compaction import PagedLayers
from dflash_plugin.engine.verify.tree_batch import TreeBatch


class _MaskedForward:
    """Takes the place of one layer's `impl.forward`."""

    # The builder sets these for each step.
    batch: CommonAttentionMetadata  # As the backend's own kernel gets it.
    seq_lens: torch.Tensor

    def __init__(self, layer: Attention, tree: TreeBatch) -> None:
        self.original = layer.impl.forward
        self.original_backend = layer.attn_backend
        self.tree = tree
        self.is_fp8 = has_fp8_cache(layer)
        self.unknown_arguments: set[str] = set()

    def __call__(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: AttentionMetadata | None,
        output: torch.Tensor,
        **extras: Any,
    ) -> torch.Tensor:
        self.unknown_arguments.update(name for name, given in extras.items() if given is not None)
        if self.unknown_arguments and self.tree.is_checked:
            raise RuntimeError(
                f"{layer.layer_name} was given {sorted(self.unknown_arguments)}, which the tree "
                'kernel does not know. Set "tree_nodes": 0 in speculator_options.'
            )
        has_mask = attn_metadata is not None and not self.unknown_arguments
        longest = self.batch.max_query_len if has_mask else 1
        has_only_trees = 1 < longest <= self.tree.tree_len
        if not has_only_trees:
            self.original(
                layer, query, key, value, kv_cache, attn_metadata, output=output, **extras
            )
        if has_only_trees or (longest > 1 and self.tree.may_have_trees):
            tree_attention(
                out=output,
                query=query,
                cache=kv_cache.view(FP8) if self.is_fp8 else kv_cache,
                block_table=self.batch.block_table_tensor,
                query_start_loc=self.batch.query_start_loc,
                seq_lens=self.seq_lens,
                positions=self.tree.positions,
                tree_mask=self.tree.tree_mask,
                sinks=getattr(layer.impl, "sinks", None),
                scales=scales_of(layer) if self.is_fp8 else None,
                scale=layer.impl.scale,
                window=layer.sliding_window or 0,
                softcap=layer.impl.logits_soft_cap or 0.0,
                max_query_len=longest,
            )
        return output


@cache
def _tree_backend(backend: type[AttentionBackend]) -> type[AttentionBackend]:
    """`backend`, with a builder that hands the batch to each of its layers that is masked."""

    class Builder(backend.get_builder_cls()):  # type: ignore[misc]
        @cached_property
        def _impls(self) -> list[AttentionImpl]:
            layers = self.vllm_config.compilation_config.static_forward_context
            return [layers[name].impl for name in self.layer_names]

        @override
        def build(
            self,
            common_prefix_len: int,
            common_attn_metadata: CommonAttentionMetadata,
            fast_build: bool = False,
        ) -> AttentionMetadata:
            forwards = [getattr(x.forward, "__wrapped__", x.forward) for x in self._impls]
            masked = [forward for forward in forwards if isinstance(forward, _MaskedForward)]
            batch = common_attn_metadata
            if masked:
                batch = batch.replace(seq_lens=masked[0].tree.backend_seq_lens[: batch.num_reqs])
            for forward in masked:
                forward.batch = batch
                forward.seq_lens = common_attn_metadata.seq_lens
            return super().build(common_prefix_len, batch, fast_build)

    return subclass_attention_backend("Tree", backend, Builder)


class AttentionLayers(PagedLayers):
    def __init__(self, layers: Sequence[Attention], tree: TreeBatch) -> None:
        super().__init__(layers, tree)
        self._forwards = [_MaskedForward(layer, tree) for layer in layers]

    @staticmethod
    def serves(layer: AttentionLayerBase) -> bool:
        return type(layer) is Attention  # A subclass attends in a way of its own.

    def unsupported(self, config: VllmConfig) -> str | None:
        for layer, forward in zip(self._layers, self._forwards, strict=True):
            is_plain = (
                layer.attn_type == AttentionType.DECODER
                and has_known_layout(layer)
                and not layer.attn_backend.forward_includes_kv_cache_update
                and layer.dtype == config.model_config.dtype
                and getattr(layer.impl, "alibi_slopes", None) is None
                and getattr(layer.impl, "chunk_lookback", -1) == -1
            )
            if not is_plain:
                return f"the tree kernel cannot serve {layer.layer_name}'s attention or cache"
            if not (has_plain_cache(layer) or has_fp8_cache(layer)):
                return f"the tree kernel cannot read a KV cache in {layer.kv_cache_dtype}"
            if forward.unknown_arguments:
                names = " and ".join(sorted(forward.unknown_arguments))
                return f"{layer.layer_name} is given {names}, which the tree kernel does not know"
        return None

    def prepare(self, runner: GPUModelRunner) -> None:
        """These layers need no memory of their own."""

    def attach(self) -> None:
        for layer, forward in zip(self._layers, self._forwards, strict=True):
            replace_attention(layer, _tree_backend(forward.original_backend), forward)

    def detach(self) -> None:
        for layer, forward in zip(self._layers, self._forwards, strict=True):
            replace_attention(layer, forward.original_backend, forward.original)

    def watch(self, probe: LayerProbe, slot_mapping: torch.Tensor) -> None:
        def watched(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
            @wraps(forward, updated=())
            def run(
                layer: Attention, query: torch.Tensor, *args: Any, **kwargs: Any
            ) -> torch.Tensor:
                def attend() -> torch.Tensor:
                    forward(layer, query, *args, **kwargs)
                    return kwargs["output"]

                entries = self._entries(layer.layer_name, slot_mapping, probe.num_rows)
                return probe.run(layer.layer_name, [query], entries, attend)

            return run

        for layer in self._layers:
            replace_attention(layer, layer.attn_backend, watched(layer.impl.forward))
