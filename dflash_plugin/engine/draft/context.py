"""Stores the draft's context: keys and values made from the target's hidden states."""

from functools import cached_property

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch

from dflash_kernels.context_inputs import context_inputs
from dflash_kernels.paged import PagedCaches
from dflash_kernels.store_context import store_context
from dflash_plugin.drafting.trees import Trees
from dflash_plugin.engine.cache_groups import Paging, groups_of, has_plain_cache
from dflash_plugin.engine.draft.model import DFlashDraft


def order_taps(draft: DFlashDraft, hidden: list[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    """vLLM gives each tapped layer once, in the target's order; `fc` wants the checkpoint's."""
    taps = draft.spec.taps or ()
    if len(hidden[0]) > tokens:  # The rest fills up a graph.
        hidden = [layer[:tokens] for layer in hidden]
    by_layer = dict(zip(sorted(set(taps)), hidden, strict=True))
    return [by_layer[tap] for tap in taps]


class ContextWriter:
    """A slot is written once after it is located. Between steps all are -1, which writes nothing.

    So a graph may store more rows than the step has, or follow a step that was stored without it.
    """

    def __init__(
        self,
        draft: DFlashDraft,
        trees: Trees,
        cache_config: KVCacheConfig,
        max_tokens: int,
    ) -> None:
        self._draft = draft
        self._trees = trees
        self._layers = [attention.attn for attention in draft.attentions]
        self._groups = groups_of([layer.layer_name for layer in self._layers], cache_config)
        self._cos_sin = draft.attentions[0].rotary_emb.cos_sin_cache
        self.max_position = len(self._cos_sin) - 1
        with draft.device:
            self._rows = torch.zeros(max_tokens, dtype=torch.int64)
            self._positions = torch.zeros(max_tokens, dtype=torch.int64)
            self._slots = torch.full((max(self._groups) + 1, max_tokens), -1)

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
        pagings: dict[int, Paging],
    ) -> None:
        for group, paging in pagings.items():
            context_inputs(
                rows=self._rows,
                positions=self._positions,
                slots=self._slots[group],
                query_start_loc=batch.query_start_loc,
                seq_lens=batch.seq_lens,
                idx_mapping=batch.idx_mapping,
                num_sampled=num_sampled,
                num_rejected=num_rejected,
                paths=self._trees.paths,
                page_table=paging.page_table,
                page_size=paging.page_size,
                page_stride=paging.page_stride,
                max_position=self.max_position,
            )

    def write(self, features: torch.Tensor, tokens: int, follows_paths: bool) -> None:
        """`features` holds the joined taps of the target's rows, in its first `tokens` rows."""
        spec = self._draft.spec
        if follows_paths:
            features = features.index_select(0, self._rows[:tokens])
        kv = self._draft.project_context(features[:tokens])
        store_context(
            kv=kv,
            key_norms=self._draft.key_norms,
            cos_sin=self._cos_sin,
            positions=self._positions[:tokens],
            slots=self._slots,
            caches=self._caches,
            eps=spec.eps,
            value_scale=spec.value_scale,
            neox=spec.neox,
        )
        if self._caches is None:
            for index, (layer, group) in enumerate(zip(self._layers, self._groups, strict=True)):
                keys, values = kv[:, index].unbind(1)
                slots = self._slots[group, :tokens]
                layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, slots)
        self._slots[:, :tokens].fill_(-1)
