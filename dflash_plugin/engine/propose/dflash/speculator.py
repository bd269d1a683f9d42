"""Has vLLM load a DFlash draft and give it a cache, which it does only for its own base class."""

from itertools import chain

import torch
from torch import nn
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.model_states.interface import ModelState
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

from dflash_kernels import checks
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.compat.runner import SpeculatorHooks
from dflash_plugin.engine.config.resolved import draft_of
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.propose.dflash.loading import load_draft, require_weights
from dflash_plugin.engine.propose.dflash.model import DFlashDraft
from dflash_plugin.engine.propose.dflash.source import DFlashSource
from dflash_plugin.engine.propose.speculator import TreeSpeculator


class DFlashTreeSpeculator(TreeSpeculator, SpeculatorHooks, DraftModelSpeculator):
    model: DFlashDraft
    source: DFlashSource

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        DraftModelSpeculator.__init__(self, vllm_config, device)
        require_weights(vllm_config)
        is_dflash2 = draft_of(self.speculative_config).dflash2 is not None
        if is_dflash2 and vllm_config.watermark_config is not None:
            raise ValueError("DFlash2 drafts cannot be watermarked. Use a DFlash draft.")
        ops = checks.DFLASH_OPS + (checks.DFLASH2_OPS if is_dflash2 else ())
        TreeSpeculator.__init__(self, vllm_config, device, req_states, ops)
        self.num_query_per_req = self.speculative_config.speculator_config.num_query_tokens
        self.draft_tokens.fill_(-1)
        self._stores_context_only = self.speculative_config.prefill_context_kv_only
        self.use_draft_logits &= not (self.options.shared_noise or self._stores_context_only)

    @override
    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        return load_draft(self.vllm_config, target_model)

    @override
    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self.use_source(DFlashSource(self, self.options))

    @override
    def free_unused_weights(self, target_model: nn.Module) -> None:
        if self._stores_context_only:
            freed = self.model.free_block_weights()
            logger.info(
                "dflash-plugin only stores the draft's context, and has freed %.1f MiB of weights.",
                freed / 2**20,
            )

    def check_local_argmax(self) -> None:
        """Greedy drafts are always reduced locally."""
        if self.use_local_argmax_reduction and self.use_draft_logits:
            raise ValueError("use_local_argmax_reduction needs draft_sample_method 'greedy'.")

    @override
    def draft_logits_spec(self, vllm_config: VllmConfig) -> tuple[torch.dtype, float]:
        if self.model.spec.dflash2:
            return torch.float32, -torch.inf
        return super().draft_logits_spec(vllm_config)

    @override
    def set_attn(
        self,
        model_state: ModelState,
        kv_cache_config: KVCacheConfig,
        block_tables: BlockTables,
        target_input_buffers: InputBuffers,
        target_attn_groups: list[list[AttentionGroup]],
        kernel_block_sizes: list[int],
    ) -> None:
        """vLLM calls this again after profiling, with other caches."""
        self.source.set_attn(kv_cache_config, block_tables, kernel_block_sizes)
        self.attn_groups = self.source.layout.attn_groups
        if self.vllm_config.kv_transfer_config is None:  # A connector reads the runner's metadata.
            for group in chain(*target_attn_groups):
                if self.draft_attn_layer_names.issuperset(group.layer_names):
                    set_fields(group, metadata_builders=[])  # The draft has its own.
        options = self.options
        self.announce(
            f"{'DFlash2' if self.model.spec.dflash2 else 'DFlash'}, {options.depth} draft tokens",
            f", block_layout={self.source.layout.name}, "
            f"draft_window={options.draft_window or 'none'}, draft_head={options.draft_head}; "
            f"the draft's KV takes {_kv_cost(self.model, kv_cache_config)}",
        )


def _kv_cost(draft: DFlashDraft, cache_config: KVCacheConfig) -> str:
    """What the draft's layers hold for a request."""
    windows = {a.attn.layer_name: a.attn.sliding_window for a in draft.attentions}
    per_token = {
        name: spec.page_size_bytes / spec.block_size
        for group in cache_config.kv_cache_groups
        for name, spec in group.kv_cache_specs.items()
        if hasattr(spec, "num_kv_heads")
    }
    sliding = {
        name
        for group in cache_config.kv_cache_groups
        if group.sliding_window_reach
        for name in group.layer_names
    }
    target = sum(size for name, size in per_token.items() if name not in windows.keys() | sliding)
    growing = sum(per_token[name] for name, window in windows.items() if not window)
    bounded = sum(per_token[name] * window for name, window in windows.items() if window)
    parts = []
    if growing:
        share = f" (+{growing / target:.0%})" if target else ""
        parts.append(f"{growing / 1024:.1f} KiB per token{share}")
    if bounded:
        parts.append(f"up to {bounded / 2**20:.2f} MiB per request")
    return " and ".join(parts)
