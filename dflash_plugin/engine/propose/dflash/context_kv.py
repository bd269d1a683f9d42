"""Stores the draft's context: what its layers cache, made from the target's hidden states."""

from typing import NamedTuple

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.utils import AttentionGroup

from dflash_kernels.dflash.context_inputs import context_inputs
from dflash_plugin.engine.compat.kv_cache import groups_of
from dflash_plugin.engine.propose.dflash.model import DFlashDraft
from dflash_plugin.engine.propose.source import VerifiedStep


def order_aux_hidden_states(
    draft: DFlashDraft, batch: InputBatch, hidden: list[torch.Tensor]
) -> list[torch.Tensor]:
    """vLLM gives each layer's once, in the target's order; `fc` wants the checkpoint's."""
    layer_ids = draft.spec.aux_layer_ids or ()
    if hidden[0].shape[0] > batch.num_tokens:  # The others are a graph's padding.
        hidden = [layer[: batch.num_tokens] for layer in hidden]
    by_layer = dict(zip(sorted(set(layer_ids)), hidden, strict=True))
    return [by_layer[layer_id] for layer_id in layer_ids]


class GroupBlocks(NamedTuple):
    """One KV cache group's block table for the batch, as the input kernels take it."""

    block_table: torch.Tensor
    kv_block_size: int
    kv_block_stride: int

    @classmethod
    def of(cls, group: AttentionGroup, tables: BlockTables) -> "GroupBlocks":
        size = tables.block_sizes[group.kv_cache_group_id]
        stride = group.kernel_block_stride * (group.kernel_block_size or 0) or size
        return cls(tables.input_block_tables[group.kv_cache_group_id], size, stride)


class ContextWriter:
    """A slot is written once after it is located. Between steps all are -1, which writes nothing.

    So a graph may store more rows than the step has, or follow a step that was stored without it.
    """

    def __init__(
        self, draft: DFlashDraft, paths: torch.Tensor, cache_config: KVCacheConfig, max_tokens: int
    ) -> None:
        self._draft = draft
        self._paths = paths
        groups = groups_of([each.attn.layer_name for each in draft.attentions], cache_config)
        draft.context_store.bind(groups)
        self.max_position = len(draft.attentions[0].rotary_emb.cos_sin_cache) - 1
        with draft.device:
            self._rows = torch.zeros(max_tokens, dtype=torch.int64)
            self._positions = torch.zeros(max_tokens, dtype=torch.int64)
            self._slot_mapping = torch.full((max(groups) + 1, max_tokens), -1)

    def locate(
        self,
        step: VerifiedStep,
        group_blocks: dict[int, GroupBlocks],
        first_row: int = 0,
        num_steps: int = 1,
    ) -> None:
        """With several steps, each request has one token in this one and in each that follows."""
        batch = step.batch
        query_start_loc, seq_lens = batch.query_start_loc, batch.seq_lens
        if num_steps > 1:
            query_start_loc, seq_lens = query_start_loc * num_steps, seq_lens + (num_steps - 1)
        for group, blocks in group_blocks.items():
            context_inputs(
                rows=self._rows,
                positions=self._positions[first_row:],
                slot_mapping=self._slot_mapping[group, first_row:],
                query_start_loc=query_start_loc,
                seq_lens=seq_lens,
                idx_mapping=batch.idx_mapping,
                num_sampled=step.num_sampled,
                num_rejected=step.num_rejected,
                paths=self._paths,
                block_table=blocks.block_table,
                kv_block_size=blocks.kv_block_size,
                kv_block_stride=blocks.kv_block_stride,
                max_position=self.max_position,
            )

    def write(self, features: torch.Tensor, tokens: int, follows_paths: bool) -> None:
        """`features` holds the target's joined aux hidden states, in its first `tokens` rows."""
        if follows_paths:
            features = features.index_select(0, self._rows[:tokens])
        projected = self._draft.project_context(features[:tokens])
        self._draft.context_store.store(projected, self._positions[:tokens], self._slot_mapping)
        self._slot_mapping[:, :tokens].fill_(-1)
