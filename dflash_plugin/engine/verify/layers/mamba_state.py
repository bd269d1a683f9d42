"""Sizes the blocks of a recurrent layer that keeps one state."""

from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv

from dflash_plugin.engine.compat.patch import set_fields


def fit_a_tree(config: VllmConfig, rows: int) -> None:
    """The scheduler gives a request at most one new state block in a step.

    So with prefix caching, no tree may be longer than a block. Only a very small model's would be.
    """
    cache = config.cache_config
    if not cache.enable_prefix_caching:
        return
    factor = cdiv(rows, cache.mamba_block_size)
    if factor > 1:
        set_fields(
            cache,
            block_size=cache.block_size * factor,
            mamba_block_size=cache.mamba_block_size * factor,
            mamba_page_size_padded=None,  # vLLM then pads it to the attention layers' block.
        )
