"""The adapter of ordinary attention."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionType
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_plugin.engine.compat.kv_cache import has_fp8_cache, has_known_layout, has_plain_cache
from dflash_plugin.engine.compat.layers import replace_attention
from dflash_plugin.engine.compat.lse import patch_backend_for_lse
from dflash_plugin.engine.verify.layer_probe import LayerProbe
from dflash_plugin.engine.verify.layers.attention.forward import MaskedForward, tree_backend
from dflash_plugin.engine.verify.layers.attention.tuning import set_routes
from dflash_plugin.engine.verify.layers.kv_compaction import PagedLayers
from dflash_plugin.engine.verify.tree_batch import TreeBatch


class AttentionLayers(PagedLayers):
    def __init__(self, layers: Sequence[Attention], tree: TreeBatch) -> None:
        super().__init__(layers, tree)
        self._forwards = [MaskedForward(layer, tree) for layer in layers]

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
        for layer in self._layers:
            patch_backend_for_lse(layer.attn_backend.get_name())

    def warm_up(self, runner: GPUModelRunner) -> None:
        set_routes(runner, self._forwards)

    def attach(self) -> None:
        for layer, forward in zip(self._layers, self._forwards, strict=True):
            replace_attention(layer, tree_backend(forward.original_backend), forward)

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
