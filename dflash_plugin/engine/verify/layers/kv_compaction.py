"""Commits a step in a paged cache, whatever a token's entry holds."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_kernels.attention.move_path import move_path
from dflash_kernels.paged import PagedCaches
from dflash_plugin.engine.compat.kv_cache import groups_of
from dflash_plugin.engine.verify.tree_batch import TreeBatch


def _as_words(cache: torch.Tensor) -> torch.Tensor:
    """Four bytes are moved at a time, so one launch serves layers of any dtype."""
    words = cache.view(torch.float32)
    return words if words.ndim == 4 else words[:, None]  # MLA's cache has no heads.


class PagedLayers:
    """What the adapters of attention and of MLA share."""

    serves_chains: ClassVar[bool] = False
    nbytes = 0

    def __init__(self, layers: Sequence[Attention | MLAAttention], tree: TreeBatch) -> None:
        self._layers = layers
        self._tree = tree

    def bind(self, runner: GPUModelRunner) -> None:
        owners = [layer for layer in self._layers if layer.kv_sharing_target_layer_name is None]
        groups = groups_of([layer.layer_name for layer in owners], runner.kv_cache_config)
        self._caches = PagedCaches([_as_words(layer.kv_cache) for layer in owners], groups)
        self._places = {layer.layer_name: place for place, layer in enumerate(owners)}

    def _entries(self, layer_name: str, slots: torch.Tensor, num_rows: int) -> list[torch.Tensor]:
        """What the step's rows hold in that layer's cache. None if it reads another's."""
        if (place := self._places.get(layer_name)) is None:
            return []
        own = slots[self._caches.groups[place], :num_rows].tolist()
        return [self._caches.entry(place, slot) for slot in own]

    def commit(
        self, batch: InputBatch, slot_mapping: torch.Tensor, num_sampled: torch.Tensor
    ) -> None:
        if batch.num_draft_tokens and self._tree.may_branch:
            move_path(
                caches=self._caches,
                slot_mapping=slot_mapping,
                query_start_loc=batch.query_start_loc,
                idx_mapping=batch.idx_mapping,
                num_sampled=num_sampled,
                paths=self._tree.paths,
            )
