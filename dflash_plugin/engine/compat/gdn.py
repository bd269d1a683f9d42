"""Patches that give loaded Gated DeltaNet layers our kernels, and one state for each request."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from dflash_plugin.engine.compat.config import our_options
from dflash_plugin.engine.compat.patch import Patch, set_fields

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.v1.attention.backend import (
        AttentionMetadata,
        AttentionMetadataBuilder,
        CommonAttentionMetadata,
    )
    from vllm.v1.kv_cache_interface import KVCacheLayerConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_LAYER = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention."
_TAKES_MASKS = "such a layer takes a mask for each request"
_SAYS_ONE_STATE = "a speculator can say that it needs no speculative states"
_CORE = Patch(
    _LAYER + "_forward_core",
    cause="vLLM's convolution and recurrence take a request's rows to be a chain",
    until=_TAKES_MASKS,
)
_DECODE_KERNEL = Patch(
    _LAYER + "gdn_decode_kernel",
    cause="The fused CUDA kernel would bypass our core. This turns it off inside the layer's "
    "opaque operator, so that a compiled graph in vLLM's cache is right with our core and without",
    until=_TAKES_MASKS,
)
_NUM_SPEC = Patch(
    _LAYER + "num_spec",
    cause="vLLM widens the convolution's window by the draft tokens, and every block grows with it",
    until=_SAYS_ONE_STATE,
)
_CACHE_CONFIG = Patch(
    _LAYER + "get_kv_cache_config",
    cause="vLLM reserves a state for each draft token",
    until=_SAYS_ONE_STATE,
)
_STATE_SHAPE = Patch(
    "vllm.model_executor.models.interfaces.IsHybrid.get_mamba_state_shape_from_config",
    cause="vLLM sizes blocks from the model's class, which other engines in the process may share",
    until="it sizes them from the loaded layers",
)
_POSTPROCESS = Patch(
    "vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState.postprocess_state",
    cause="After a step, vLLM notes which speculative state was accepted, and copies from it. "
    "Our commit leaves nothing to note or copy",
    until="vLLM does neither for a cache group with no speculative blocks",
)
_SPECULATIVE_BLOCKS = Patch(
    "vllm.v1.attention.backends.gdn_attn.GDNAttentionMetadataBuilder.num_speculative_blocks",
    cause="The builder gathers a state for each draft token",
    until="it takes the count from its cache group",
)
_BUILD = Patch(
    "vllm.v1.attention.backends.gdn_attn.GDNAttentionMetadataBuilder.build",
    cause="In an engine that speculates, every decoding request counts as verifying drafts. With "
    "one state, a step that has none can run the kernels of plain decoding",
    until=_SAYS_ONE_STATE,
)


def replace_gdn_core(layer: MambaBase, core: Callable[..., None] | None) -> None:
    """The layer's convolution and recurrence. None restores them."""
    if core is None:
        return _CORE.remove(on=layer)
    _CORE.replace(core, on=layer)
    if layer.gdn_decode_kernel == "cuda":
        _DECODE_KERNEL.replace("triton", on=layer)


def run_gdn_core(layer: MambaBase, mixed_qkv: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
    """The layer's own. Remove this when `replace_gdn_core` goes."""
    type(layer)._forward_core(layer, mixed_qkv, b, a, out)


def keep_one_state(runner: GPUModelRunner, layers: Sequence[MambaBase]) -> None:
    """Call before vLLM chooses the size of a block."""
    model_class: type = type(runner.get_model())
    _patch_state_shape(model_class)
    _POSTPROCESS.replace(lambda *_: None, on=runner.model_state)
    for layer in layers:
        _NUM_SPEC.replace(0, on=layer)
        _CACHE_CONFIG.replace(partial(_without_speculative_blocks, layer), on=layer)


def gather_one_state(builder: AttentionMetadataBuilder) -> None:
    _SPECULATIVE_BLOCKS.replace(0, on=builder)


def decode_plainly_without_drafts(builder: AttentionMetadataBuilder) -> None:
    """It goes by rows, so that a dummy batch agrees with the graph that it replays."""

    def build(
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> AttentionMetadata:
        batch, drafts = common_attn_metadata, num_decode_draft_tokens_cpu
        if drafts is not None:
            rows = np.diff(batch.query_start_loc_cpu.numpy())
            drafts = drafts if (rows[drafts.numpy() >= 0] > 1).any() else None
        return original(common_prefix_len, batch, num_accepted_tokens, drafts, fast_build)

    original = _BUILD.replace(build, on=builder)


@cache
def _patch_state_shape(model_class: type) -> None:
    def state_shape(original: Callable, cls: type, vllm_config: VllmConfig) -> tuple:
        if our_options(vllm_config).get("one_state"):
            vllm_config = copy.copy(vllm_config)
            set_fields(vllm_config, speculative_config=None)
        return original(cls, vllm_config)

    _STATE_SHAPE.wrap(state_shape, on=model_class)


def _without_speculative_blocks(layer: MambaBase, config: VllmConfig) -> KVCacheLayerConfig:
    original = type(layer).get_kv_cache_config(layer, config)
    manager = original.manager_config.replace_params(num_speculative_blocks=0)
    return replace(original, manager_config=manager)
