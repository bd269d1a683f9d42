"""One layer's attention in a step that may hold trees, and the builder that prepares it."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadata,
    CommonAttentionMetadata,
    subclass_attention_backend,
)

from dflash_kernels.attention.merge_tree import merge_tree
from dflash_kernels.attention.tree_attention import tree_attention
from dflash_kernels.fp8 import FP8
from dflash_plugin.engine.compat.kv_cache import has_fp8_cache
from dflash_plugin.engine.compat.layers import scales_of
from dflash_plugin.engine.compat.lse import LogSumExp, collect_lse
from dflash_plugin.engine.verify.layers.attention.routes import Choice, Routes, Size
from dflash_plugin.engine.verify.tree_batch import StepTrees, TreeBatch


class MaskedForward:
    """Takes the place of one layer's `impl.forward`."""

    # The builder sets these for each step.
    batch: CommonAttentionMetadata  # As the backend's own kernel gets it.
    seq_lens: torch.Tensor

    def __init__(self, layer: Attention, tree: TreeBatch) -> None:
        self.layer = layer
        self.original = layer.impl.forward
        self.original_backend = layer.attn_backend
        self.tree = tree
        self.routes = Routes.untimed(tree.tree_len, is_split=False)
        self.unknown_arguments: set[str] = set()
        self.has_given_lse = False
        self._is_fp8 = has_fp8_cache(layer)
        # FlashAttention 4 compiles its variants on demand, and warms none with a log-sum-exp.
        self._splits_beside_prompts = getattr(layer.impl, "vllm_flash_attn_version", None) != 4

    def __call__(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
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
        run_backend = partial(
            self.original,
            layer,
            query,
            key,
            value,
            kv_cache,
            attn_metadata,
            output=output,
            **extras,
        )
        has_mask = attn_metadata is not None and not self.unknown_arguments
        if has_mask and (trees := self.tree.trees_in(self.batch)).may_branch:
            self._attend(trees, self.kernel_arguments(query, kv_cache, output), run_backend)
        else:
            run_backend()
        return output

    def choose(self, trees: StepTrees) -> Choice:
        choice = self.routes.choose(Size(trees.max_rows, trees.num_reqs))
        if trees.has_prompts and not self._splits_beside_prompts:
            return Choice(False, choice.tiling)
        return choice

    def _attend(
        self, trees: StepTrees, arguments: dict[str, Any], run_backend: Callable[[], object]
    ) -> None:
        choice = self.choose(trees)
        if choice.is_split:
            with collect_lse() as found:
                run_backend()
            # FlashInfer may send some trees down its path for prompts, which gives none.
            if len(found) == 1 and len(found[0].values) >= trees.end_token:
                self.has_given_lse = True
                return self._merge(found[0], trees, arguments)
        elif trees.has_prompts:
            run_backend()
        tree_attention(
            **arguments,
            positions=self.tree.positions,
            window=self.layer.sliding_window or 0,
            max_rows=trees.max_rows,
            tiling=choice.tiling,
        )

    def _merge(self, lse: LogSumExp, trees: StepTrees, arguments: dict[str, Any]) -> None:
        merge_tree(
            **arguments,
            lse=lse.values,
            lse_base=lse.base,
            query_rotary=None,
            value_offset=self.layer.head_size,
            max_rows=trees.max_rows,
        )

    def kernel_arguments(
        self, query: torch.Tensor, kv_cache: torch.Tensor, output: torch.Tensor
    ) -> dict[str, Any]:
        """Those that the two routes' kernels share."""
        impl = self.layer.impl
        return {
            "out": output,
            "query": query,
            "cache": kv_cache.view(FP8) if self._is_fp8 else kv_cache,
            "block_table": self.batch.block_table_tensor,
            "query_start_loc": self.batch.query_start_loc,
            "seq_lens": self.seq_lens,
            "tree_mask": self.tree.tree_mask,
            "sinks": getattr(impl, "sinks", None),
            "scales": scales_of(self.layer) if self._is_fp8 else None,
            "scale": impl.scale,
            "softcap": impl.logits_soft_cap or 0.0,
        }


@cache
def tree_backend(backend: type[AttentionBackend]) -> type[AttentionBackend]:
    """`backend`, with a builder that hands the batch to each of its layers that is masked."""

    class Builder(backend.get_builder_cls()):  # type: ignore[misc]
        _first_forward: object = None
        _masked: list[MaskedForward]

        @cached_property
        def _impls(self) -> list[AttentionImpl]:
            layers = self.vllm_config.compilation_config.static_forward_context
            return [layers[name].impl for name in self.layer_names]

        def _find_masked(self) -> list[MaskedForward]:
            """All layers are attached, watched and detached together."""
            if self._impls[0].forward is not self._first_forward:
                self._first_forward = self._impls[0].forward
                forwards = [getattr(x.forward, "__wrapped__", x.forward) for x in self._impls]
                self._masked = [each for each in forwards if isinstance(each, MaskedForward)]
            return self._masked

        @override
        def build(
            self,
            common_prefix_len: int,
            common_attn_metadata: CommonAttentionMetadata,
            fast_build: bool = False,
        ) -> AttentionMetadata:
            masked, batch = self._find_masked(), common_attn_metadata
            if masked:
                tree = masked[0].tree
                trees = tree.trees_in(batch)
                unlike = {each.routes: each for each in masked} if trees.max_rows > 1 else {}
                is_split = any(each.choose(trees).is_split for each in unlike.values())
                batch = batch.replace(seq_lens=tree.lengths_for_backend(batch.seq_lens, is_split))
            for forward in masked:
                forward.batch = batch
                forward.seq_lens = common_attn_metadata.seq_lens
            return super().build(common_prefix_len, batch, fast_build)

    return subclass_attention_backend("Tree", backend, Builder)
