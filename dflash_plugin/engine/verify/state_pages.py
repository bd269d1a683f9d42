"""Sizes a recurrent layer's cache for one state, where vLLM has one for each draft token."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_plugin.engine import upstream


def keep_one_state(runner: GPUModelRunner, layers: Sequence[MambaBase]) -> None:
    """Call before vLLM chooses the size of a page."""
    upstream.narrow_windows(runner, layers)
    upstream.stop_shifting_states(runner)
    for layer in layers:
        layer.get_kv_cache_config = partial(_without_speculative_blocks, layer)


def _without_speculative_blocks(layer: MambaBase, config: VllmConfig) -> KVCacheLayerConfig:
    stock = type(layer).get_kv_cache_config(layer, config)
    manager = stock.manager_config.replace_params(num_speculative_blocks=0)
    return replace(stock, manager_config=manager)


def fit_a_tree(config: VllmConfig, rows: int) -> None:
    """The scheduler gives a request at most one new state page in a step.

    So with prefix caching, no tree may be longer than a page. Only a very small model's would be.
    """
    cache = config.cache_config
    if not cache.enable_prefix_caching:
        return
    factor = cdiv(rows, cache.mamba_block_size)
    if factor > 1:
        cache.block_size *= factor
        cache.mamba_block_size *= factor
        cache.mamba_page_size_padded = None  # vLLM then pads it to the attention layers' page.
