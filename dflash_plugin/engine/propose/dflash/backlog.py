"""The draft's context in steps with no draft pass: zeros, until the draft returns.

Then each running request's latest tokens are stored from their hidden states, which wait here.
Older ones stay zeros, which costs the draft little, and is never another request's text.
"""

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig

from dflash_plugin.engine.propose.dflash.context_kv import (
    ContextWriter,
    GroupBlocks,
    order_aux_hidden_states,
)
from dflash_plugin.engine.propose.dflash.model import DFlashDraft
from dflash_plugin.engine.propose.source import VerifiedStep

_LEAST_ROWS = 512
_MOST_STEPS = 32  # That the draft catches up on. More have not shown a gain.
_ALIGNMENT = 16  # Triton would compile again for an address or a stride that is no multiple of it.
_NOBODY = -1


class ContextBacklog(ContextWriter):
    """A ring of rows. Each keeps its slot, so it must be forgotten before its block is freed."""

    def __init__(
        self,
        config: VllmConfig,
        draft: DFlashDraft,
        paths: torch.Tensor,
        cache_config: KVCacheConfig,
    ) -> None:
        rows = round_up(max(_LEAST_ROWS, config.scheduler_config.max_num_seqs), _ALIGNMENT)
        super().__init__(draft, paths, cache_config, rows + _ALIGNMENT)  # The last have no slot.
        width = len(draft.spec.aux_layer_ids or ()) * draft.spec.aux_hidden_size
        self._features = paths.new_zeros(rows + 1, width, dtype=config.model_config.dtype)
        self._zeros = torch.zeros_like(draft.project_context(self._features[:rows]))
        self._owners = np.full(rows, _NOBODY)  # Each row's req_idx.
        self._added_at = np.zeros(rows, dtype=np.int64)
        self._step = self._next_row = 0
        # A sliding layer's blocks are freed as they leave its window.
        windows = [each.attn.sliding_window for each in draft.attentions]
        tree_len = paths.shape[1]
        self._most_steps = min([_MOST_STEPS, *(size // tree_len - 2 for size in windows if size)])
        self.is_empty = True

    def add(self, step: VerifiedStep, group_blocks: dict[int, GroupBlocks], is_tree: bool) -> bool:
        """Call in every step with no pass. False if the step's context must be stored now."""
        batch, count = step.batch, step.batch.num_tokens
        self._step += 1
        if batch.has_prefill or count > len(self._owners):
            return False
        first = self._next_row if self._next_row + count <= len(self._owners) else 0
        rows = slice(first, first + count)
        self._next_row = round_up(rows.stop, _ALIGNMENT // self._positions.element_size())
        self._owners[rows] = batch.idx_mapping_np.repeat(batch.num_scheduled_tokens)
        self._added_at[rows] = self._step
        self.is_empty = False

        self.locate(step, group_blocks, first)
        hidden = order_aux_hidden_states(self._draft, step)
        if is_tree:
            joined = torch.cat(hidden, 1)
            torch.index_select(joined, 0, self._rows[:count], out=self._features[rows])
        else:
            torch.cat(hidden, 1, out=self._features[rows])
        store = self._draft.context_store.store
        store(self._zeros[:count], self._positions[rows], self._slot_mapping[:, first:])
        return True

    def forget_request(self, req_idx: int) -> None:
        self._owners[self._owners == req_idx] = _NOBODY

    def clear(self) -> None:
        self._owners[:] = _NOBODY
        self.is_empty = True

    def catch_up(self, req_idx: np.ndarray) -> None:
        """For the step's requests alone. The scheduler may have freed another's blocks by now."""
        is_recent = self._added_at > self._step - self._most_steps
        if rows := np.flatnonzero(is_recent & np.isin(self._owners, req_idx)).tolist():
            self._store(rows)
        self.clear()

    def warm_up(self) -> None:
        self._store([len(self._owners)])

    def _store(self, rows: list[int]) -> None:
        padding = [len(self._owners)] * (-len(rows) % _ALIGNMENT)
        index = async_tensor_h2d(rows + padding, self._features.device, torch.int64)
        projected = self._draft.project_context(self._features[index])
        slots = self._slot_mapping.index_select(1, index)
        self._draft.context_store.store(projected, self._positions[index], slots)
