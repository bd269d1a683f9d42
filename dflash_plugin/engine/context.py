"""Stores the draft's context: keys and values made from the target's hidden states."""

from functools import cached_property

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch

from dflash_kernels.context_inputs import context_inputs
from dflash_kernels.paged import PagedCaches
from dflash_kernels.store_context import store_context
from dflash_plugin.engine.cache_groups import Paging, groups_of, has_plain_cache
from dflash_plugin.engine.model import DFlashDraft


def join_taps(draft: DFlashDraft, states: list[torch.Tensor], tokens: int) -> torch.Tensor:
    """vLLM gives each tapped layer once, in the target's order; `fc` wants the checkpoint's."""
    taps = draft.spec.taps or ()
    if len(states[0]) > tokens:
        states = [state[:tokens] for state in states]
    by_layer = dict(zip(sorted(set(taps)), states, strict=True))
    return torch.cat([by_layer[tap] for tap in taps], 1)


class ContextWriter:
    def __init__(self, draft: DFlashDraft, cache_config: KVCacheConfig, max_tokens: int) -> None:
        self._draft = draft
        self._layers = [attention.attn for attention in draft.attentions]
        self._groups = groups_of(self._layers, cache_config)
        self._cos_sin = draft.attentions[0].rotary_emb.cos_sin_cache
        self.max_position = len(self._cos_sin) - 1
        with draft.device:
            self._rows, self._positions = torch.zeros(2, max_tokens, dtype=torch.int64)
            self._slots = torch.zeros(max(self._groups) + 1, max_tokens, dtype=torch.int64)

    @cached_property
    def _caches(self) -> PagedCaches | None:
        """vLLM binds the caches after this is made. A quantized one is the backend's to write."""
        if not all(map(has_plain_cache, self._layers)):
            return None
        return PagedCaches([layer.kv_cache for layer in self._layers], self._groups)

    def locate(
        self,
        batch: InputBatch,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        paths: torch.Tensor,
        pagings: dict[int, Paging],
    ) -> None:
        for group, paging in pagings.items():
            context_inputs(
                self._rows, self._positions, self._slots[group], batch.query_start_loc,
                batch.seq_lens, batch.idx_mapping, num_sampled, num_rejected, paths, *paging,
                self.max_position,
            )  # fmt: skip

    def locate_nowhere(self) -> None:
        self._slots.fill_(-1)

    def write(self, features: torch.Tensor, follows_paths: bool) -> None:
        spec, tokens = self._draft.spec, len(features)
        if follows_paths:
            features = features.index_select(0, self._rows[:tokens])
        kv = self._draft.project_context(features)
        store_context(
            kv, self._draft.key_norms, self._cos_sin, self._positions[:tokens], self._slots,
            self._caches, spec.eps, spec.value_scale, spec.neox,
        )  # fmt: skip
        if self._caches is None:
            for index, (layer, group) in enumerate(zip(self._layers, self._groups, strict=True)):
                slots = self._slots[group, :tokens]
                layer.impl.do_kv_cache_update(layer, *kv[:, index].unbind(1), layer.kv_cache, slots)
