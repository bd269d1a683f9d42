"""The draft's context in steps with no draft pass: zeros, until the draft returns.

Then each running request's latest tokens are stored from their hidden states, which wait here.
Older ones stay zeros, which costs the draft little, and is never another request's text.
"""

from collections import deque

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.input_batch import InputBatch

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


def _is_plain(batch: InputBatch) -> bool:
    return batch.num_tokens == batch.num_reqs and not batch.has_prefill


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
        self._feature_rows = np.arange(rows + 1)  # Those of one step lie together.
        self._step = self._next_row = 0
        self._target = config.model_config  # vLLM may yet lower its max_model_len.
        self._num_lookahead_tokens = config.num_lookahead_tokens
        self._plain_req_ids: list[str] = []  # The last step's, if it was plain.
        self._num_plain_steps = 0  # Of just those requests, after their first.
        self._prepared: deque[torch.Tensor] = deque()  # The features of each step to come.
        # A sliding layer's blocks are freed as they leave its window.
        windows = [each.attn.sliding_window for each in draft.attentions]
        tree_len = paths.shape[1]
        self._most_steps = min([_MOST_STEPS, *(size // tree_len - 2 for size in windows if size)])
        self.is_empty = True

    def add(self, step: VerifiedStep, group_blocks: dict[int, GroupBlocks], is_tree: bool) -> bool:
        """Call in every step with no pass. False if the step's context must be stored now."""
        batch, count = step.batch, step.batch.num_tokens
        if self.add_prepared(batch, step.aux_hidden_states):
            return True
        if self._repeats(batch):
            self._num_plain_steps += 1
        else:
            self._end_plain_steps()
            self._plain_req_ids = batch.req_ids if _is_plain(batch) else []
        self._step += 1
        if batch.has_prefill or count > len(self._owners):
            return False
        self._prepare(step, group_blocks, self._count_steps_to_prepare(batch))
        hidden = order_aux_hidden_states(self._draft, batch, step.aux_hidden_states)
        if is_tree:
            joined = torch.cat(hidden, 1)
            torch.index_select(joined, 0, self._rows[:count], out=self._prepared.popleft())
        else:
            torch.cat(hidden, 1, out=self._prepared.popleft())
        return True

    def add_prepared(self, batch: InputBatch, aux_hidden_states: list[torch.Tensor]) -> bool:
        """In place of `add`, if an earlier step has given this one its rows and its zeros."""
        if not (self._prepared and self._repeats(batch)):
            return False
        self._step += 1
        self._num_plain_steps += 1
        hidden = order_aux_hidden_states(self._draft, batch, aux_hidden_states)
        torch.cat(hidden, 1, out=self._prepared.popleft())
        return True

    def _repeats(self, batch: InputBatch) -> bool:
        return _is_plain(batch) and batch.req_ids == self._plain_req_ids

    def _count_steps_to_prepare(self, batch: InputBatch) -> int:
        """A batch that has decoded plainly for some steps will probably do so for as many more."""
        if self._num_plain_steps < 2:
            return 1
        longest = int(batch.num_computed_tokens_np.max()) + 1
        num_allocated = 1 + min(self._num_lookahead_tokens, self._target.max_model_len - longest)
        num_fitting = len(self._owners) // (2 * batch.num_reqs)
        return max(min(self._num_plain_steps, num_allocated, num_fitting), 1)

    def _prepare(
        self, step: VerifiedStep, group_blocks: dict[int, GroupBlocks], num_steps: int
    ) -> None:
        """Gives rows to this step and the plain ones after it, and stores their zeros."""
        batch, count = step.batch, step.batch.num_tokens * num_steps
        first = self._next_row if self._next_row + count <= len(self._owners) else 0
        rows = slice(first, first + count)
        self._next_row = round_up(rows.stop, _ALIGNMENT // self._positions.element_size())
        tokens, steps = np.divmod(np.arange(count), num_steps)
        self._owners[rows] = batch.idx_mapping_np.repeat(batch.num_scheduled_tokens * num_steps)
        self._added_at[rows] = self._step + steps
        self._feature_rows[rows] = first + steps * batch.num_tokens + tokens
        self._prepared.extend(self._features[rows].split(batch.num_tokens))
        self.is_empty = False

        self.locate(step, group_blocks, first, num_steps)
        store = self._draft.context_store.store
        store(self._zeros[:count], self._positions[rows], self._slot_mapping[:, first:])

    def _end_plain_steps(self) -> None:
        if self._prepared:
            self._owners[self._added_at > self._step] = _NOBODY
            self._prepared.clear()
        self._plain_req_ids, self._num_plain_steps = [], 0

    def forget_request(self, req_idx: int) -> None:
        self._end_plain_steps()
        self._owners[self._owners == req_idx] = _NOBODY

    def clear(self) -> None:
        self._end_plain_steps()
        self._owners[:] = _NOBODY
        self.is_empty = True

    def catch_up(self, req_idx: np.ndarray) -> None:
        """For the step's requests alone. The scheduler may have freed another's blocks by now."""
        self._end_plain_steps()
        is_recent = self._added_at > self._step - self._most_steps
        if len(rows := np.flatnonzero(is_recent & np.isin(self._owners, req_idx))):
            self._store(rows)
        self.clear()

    def warm_up(self) -> None:
        self._store(np.array([len(self._owners)]))

    def _store(self, rows: np.ndarray) -> None:
        rows = np.pad(rows, (0, -len(rows) % _ALIGNMENT), constant_values=len(self._owners))
        both = np.stack([rows, self._feature_rows[rows]])
        index, feature_index = async_tensor_h2d(both, self._features.device, torch.int64)
        projected = self._draft.project_context(self._features[feature_index])
        slots = self._slot_mapping.index_select(1, index)
        self._draft.context_store.store(projected, self._positions[index], slots)
