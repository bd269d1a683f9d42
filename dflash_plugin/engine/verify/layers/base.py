"""The adapters that make the target's layers verify trees: one for each kind of layer."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_plugin.engine.config.fallback import reason_for_vllm_layers
from dflash_plugin.engine.config.resolved import deployment_of
from dflash_plugin.engine.verify.layer_probe import LayerProbe
from dflash_plugin.engine.verify.tree_batch import TreeBatch
from dflash_plugin.options.support import LAYER_KINDS, reason_for_chains


class TreeLayers(Protocol):
    """All the target's layers of one kind. What that kind changes is here and nowhere else."""

    serves_chains: ClassVar[bool]  # Whether it stays when the target verifies no trees.
    nbytes: int  # What `prepare` has allocated.

    def __init__(self, layers: Sequence[AttentionLayerBase], tree: TreeBatch) -> None: ...

    @staticmethod
    def serves(layer: AttentionLayerBase) -> bool:
        """Whether the layer is of this kind."""

    def unsupported(self, config: VllmConfig) -> str | None:
        """The reason for chains. It is asked again once the layers have run."""

    def prepare(self, runner: GPUModelRunner) -> None:
        """It is going to serve. Blocks have not been sized yet, nor has memory been profiled."""

    def attach(self) -> None:
        """From now on the layers honour the tree's mask."""

    def detach(self) -> None:
        """From now on they run vLLM's own code."""

    def watch(self, probe: LayerProbe, slot_mapping: torch.Tensor) -> None:
        """Until the next `attach` or `detach`, what the layers run goes through `probe`."""

    def bind(self, runner: GPUModelRunner) -> None:
        """Caches have been allocated. After profiling, that happens again."""

    def warm_up(self, runner: GPUModelRunner) -> None:
        """Before trees are checked: choose among its kernels, and compile all that may run."""

    def commit(
        self, batch: InputBatch, slot_mapping: torch.Tensor, num_sampled: torch.Tensor
    ) -> None:
        """Leave the caches as if only each request's accepted path had been run."""


class TargetLayers:
    """The adapters of one target, together. One unmasked layer would corrupt the text."""

    def __init__(self, layers: dict[str, AttentionLayerBase], tree: TreeBatch) -> None:
        self.tree = tree
        self.verifies_trees = True
        self._adapters: list[TreeLayers] = []
        self._unserved = dict(layers)
        for path in filter(None, (kind.adapter for kind in LAYER_KINDS)):
            adapter = resolve_obj_by_qualname(path)
            names = [name for name, layer in self._unserved.items() if adapter.serves(layer)]
            if names:
                self._adapters.append(adapter([self._unserved.pop(name) for name in names], tree))

    def unsupported(self, config: VllmConfig) -> str | None:
        deployment = deployment_of(config.speculative_config)
        reason = reason_for_chains(deployment, config.cache_config.cache_dtype)
        if reason := reason or reason_for_vllm_layers(config):
            return reason
        for adapter in self._adapters:
            if reason := adapter.unsupported(config):
                return reason
        name = next(iter(self._unserved), None)
        return None if name is None else f"{name} is a kind of layer that has no tree kernel"

    def for_chains(self, config: VllmConfig) -> "TargetLayers | None":
        """Lets go of every adapter that chains have no use for. None if that is all of them."""
        self.verifies_trees = False
        kept = [x for x in self._adapters if x.serves_chains and not x.unsupported(config)]
        for adapter in self._adapters:
            if adapter not in kept:
                adapter.detach()
        self._adapters = kept
        return self if kept else None

    @property
    def nbytes(self) -> int:
        return sum(adapter.nbytes for adapter in self._adapters)

    def prepare(self, runner: GPUModelRunner) -> None:
        for adapter in self._adapters:
            adapter.prepare(runner)

    def attach(self) -> None:
        for adapter in self._adapters:
            adapter.attach()

    def detach(self) -> None:
        for adapter in self._adapters:
            adapter.detach()

    def watch(self, probe: LayerProbe, slot_mapping: torch.Tensor) -> None:
        for adapter in self._adapters:
            adapter.watch(probe, slot_mapping)

    def bind(self, runner: GPUModelRunner) -> None:
        for adapter in self._adapters:
            adapter.bind(runner)

    def warm_up(self, runner: GPUModelRunner) -> None:
        for adapter in self._adapters:
            adapter.warm_up(runner)

    def commit(
        self, batch: InputBatch, slot_mapping: torch.Tensor, num_sampled: torch.Tensor
    ) -> None:
        for adapter in self._adapters:
            adapter.commit(batch, slot_mapping, num_sampled)
