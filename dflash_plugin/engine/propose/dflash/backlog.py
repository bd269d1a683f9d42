"""Keeps the hidden states of plain steps, from which the draft's context is stored later, at once.

So the context never has a gap, in a request or in the prefix cache.
"""

import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from dflash_plugin.engine.propose.dflash.context_kv import (
    ContextWriter,
    GroupBlocks,
    order_aux_hidden_states,
)
from dflash_plugin.engine.propose.dflash.model import DFlashDraft
from dflash_plugin.engine.propose.source import VerifiedStep

_ROWS = 256  # With so many, storing no longer waits for the draft's weights.


class ContextBacklog:
    """A row's slot is found when the row is kept, so it must be stored before its block is reused.

    A block is freed when its request leaves, or when it falls out of a sliding window.
    """

    def __init__(
        self,
        config: VllmConfig,
        draft: DFlashDraft,
        paths: torch.Tensor,
        cache_config: KVCacheConfig,
    ) -> None:
        rows = min(_ROWS, config.scheduler_config.max_num_batched_tokens)
        self._draft = draft
        self._writer = ContextWriter(draft, paths, cache_config, rows)
        width = len(draft.spec.aux_layer_ids or ()) * draft.spec.aux_hidden_size
        dtype = config.model_config.dtype
        self._features = torch.zeros(rows, width, dtype=dtype, device=draft.device)
        windows = [each.attn.sliding_window for each in draft.attentions]
        self._max_steps = min((window // 2 for window in windows if window), default=rows)
        self._num_rows = self._num_steps = 0
        self._has_freed_blocks = False

    def _has_room(self, num_rows: int) -> bool:
        fits = self._num_rows + num_rows <= len(self._features)
        return fits and self._num_steps < self._max_steps

    def add(self, step: VerifiedStep, group_blocks: dict[int, GroupBlocks]) -> bool:
        """False if it cannot keep this step."""
        batch, first = step.batch, self._num_rows
        if batch.has_prefill or batch.num_draft_tokens or not self._has_room(batch.num_tokens):
            return False
        self._writer.locate(step, group_blocks, first)
        rows = self._features[first : first + batch.num_tokens]
        torch.cat(order_aux_hidden_states(self._draft, step), 1, out=rows)
        # Triton would compile again for an address that is not a multiple of 16.
        self._num_rows = min(first + len(rows) + len(rows) % 2, len(self._features))
        self._num_steps += 1
        return True

    def is_due(self, step: SchedulerOutput) -> bool:
        """Call as each step begins, empty ones too. They write no block, and may come in sleep."""
        if not self._num_rows:
            return False
        self._has_freed_blocks |= bool(step.finished_req_ids or step.preempted_req_ids)
        if not (num_rows := step.total_num_scheduled_tokens):
            return False
        proposes = step.num_spec_tokens_to_schedule and not step.skip_drafts
        shares_blocks = step.scheduled_new_reqs or step.kv_cache_block_copies
        is_kept = num_rows == len(step.num_scheduled_tokens) and self._has_room(num_rows)
        return bool(self._has_freed_blocks or proposes or shares_blocks or not is_kept)

    def store(self) -> None:
        if self._num_rows:
            self._writer.write(self._features, self._num_rows, follows_paths=False)
        self._num_rows = self._num_steps = 0
        self._has_freed_blocks = False

    def warm_up(self) -> None:
        self._writer.write(self._features, len(self._features), follows_paths=False)
