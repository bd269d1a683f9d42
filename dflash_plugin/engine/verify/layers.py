"""The adapters that make the target's layers verify trees: one for each kind of layer."""

from collections.abc import Sequence
from typing import Protocol

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch

from dflash_plugin.engine.slots import is_recurrent
from dflash_plugin.engine.verify.batch import TreeBatch
from dflash_plugin.engine.verify.paged import PagedLayers


class TreeLayers(Protocol):
    """All the target's layers of one kind. What that kind changes is here and nowhere else."""

    def __init__(self, layers: Sequence[AttentionLayerBase], tree: TreeBatch) -> None: ...

    @staticmethod
    def serves(layer: AttentionLayerBase) -> bool:
        """Whether the layer is of this kind."""

    def unsupported(self, config: VllmConfig) -> str | None:
        """The reason for chains. It is asked again once the layers have run."""

    def attach(self) -> None:
        """From now on the layers honour the tree's mask."""

    def detach(self) -> None:
        """From now on they run vLLM's own code."""

    def bind(self, kv_cache_config: KVCacheConfig) -> None:
        """Caches have been allocated. After profiling, that happens again."""

    def commit(self, batch: InputBatch, slots: torch.Tensor, num_emitted: torch.Tensor) -> None:
        """Leave the caches as if only each request's accepted path had been run."""


ADAPTERS: tuple[type[TreeLayers], ...] = (PagedLayers,)


class TargetLayers:
    """The adapters of one target, together. One unmasked layer would corrupt the text."""

    def __init__(self, layers: dict[str, AttentionLayerBase], tree: TreeBatch) -> None:
        self.tree = tree
        self._adapters: list[TreeLayers] = []
        self._unserved = dict(layers)
        for adapter in ADAPTERS:
            names = [name for name, layer in self._unserved.items() if adapter.serves(layer)]
            if names:
                self._adapters.append(adapter([self._unserved.pop(name) for name in names], tree))

    def unsupported(self, config: VllmConfig) -> str | None:
        if reason := _reason_in_settings(config):
            return reason
        if not self._unserved:
            return next(filter(None, (each.unsupported(config) for each in self._adapters)), None)
        if config.model_config.use_mla:
            return "the target has latent attention (MLA)"
        return f"{next(iter(self._unserved))} is a kind of layer that has no tree kernel"

    def attach(self) -> None:
        for adapter in self._adapters:
            adapter.attach()

    def detach(self) -> None:
        for adapter in self._adapters:
            adapter.detach()

    def bind(self, kv_cache_config: KVCacheConfig) -> None:
        for adapter in self._adapters:
            adapter.bind(kv_cache_config)

    def commit(self, batch: InputBatch, slots: torch.Tensor, num_emitted: torch.Tensor) -> None:
        for adapter in self._adapters:
            adapter.commit(batch, slots, num_emitted)


def _reason_in_settings(config: VllmConfig) -> str | None:
    model, parallel = config.model_config, config.parallel_config
    is_two_sided = model.is_mm_prefix_lm or model.rswa_window is not None
    has_connector = config.kv_transfer_config is not None
    reasons = {
        "the target has recurrent layers": is_recurrent(model),
        "the target has two-sided attention": is_two_sided,
        "a KV connector would save rows before they are moved": has_connector,
        "VLLM_BATCH_INVARIANT is set, and a tree's rounding varies": envs.VLLM_BATCH_INVARIANT,
        "elastic EP warms up on a live cache, where no proof can run": parallel.enable_elastic_ep,
        "micro-batching is on": parallel.use_ubatching,
        "batch-sharded sampling is on": parallel.enable_batch_sharded_sampling,
        "per-token outputs are exported": config.aux_output_config.enabled,
        "KV sharing's fast prefill is on": config.cache_config.kv_sharing_fast_prefill,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
