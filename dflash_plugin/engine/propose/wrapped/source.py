"""Shows one of vLLM's speculators the accepted path as a chain, and builds trees from its draft."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from dflash_kernels.tree.move_rows import move_rows
from dflash_plugin.engine.propose.candidates import Candidates
from dflash_plugin.engine.propose.source import DraftBatch, DraftOutputs, VerifiedStep
from dflash_plugin.engine.propose.speculator import TreeSpeculator
from dflash_plugin.engine.propose.tree_graphs import TreeGraphs


class WrappedSource:
    outputs: DraftOutputs
    skips_requests = False

    def __init__(self, speculator: Any) -> None:
        """`speculator` is a `WrappedSpeculator`, with its mixins."""
        self._speculator = speculator
        self._vllm: Any = super(TreeSpeculator, speculator)  # The methods that ours override.
        self._trees = speculator.trees
        self._depth = speculator.options.depth
        self._reads_hidden_states = speculator.speculative_config.uses_target_hidden_states
        self.form = speculator.form
        self.top_k = speculator.candidates.token_ids.shape[2]

    def update_requests(self, step: SchedulerOutput) -> None:
        """vLLM tells its speculator all that it needs."""

    def repeat_plain_step(self, batch: InputBatch, aux_hidden_states: list[torch.Tensor]) -> bool:
        return False

    def update(
        self, step: VerifiedStep, will_draft: bool, timer: AbstractContextManager[None]
    ) -> None:
        """vLLM's draft reads a step through its attention metadata, so that cannot be put off."""
        if self._speculator.options.tree_nodes and step.batch.num_draft_tokens:
            self._move_accepted_rows(step)
        if not will_draft:  # Another rank's draft may still need this one's experts.
            is_needed = step.ranks_draft and step.dp_sync_state is not None
            self._propose(step, self._depth if is_needed else 0)

    def _move_accepted_rows(self, step: VerifiedStep) -> None:
        """In place, as the target has no more use for them. So the draft never caches a tree."""
        batch, inputs = step.batch, [step.batch.input_ids[:, None], step.batch.positions[:, None]]
        if self._reads_hidden_states:
            inputs += step.aux_hidden_states or [step.last_hidden_states]
        for rows in {each.data_ptr(): each for each in inputs}.values():
            move_rows(
                words=rows.view(len(rows), -1).view(torch.int32),
                query_start_loc=batch.query_start_loc,
                idx_mapping=batch.idx_mapping,
                num_sampled=step.num_sampled,
                paths=self._trees.paths,
            )

    def _propose(self, step: VerifiedStep, depth: int, **dummy: bool) -> None:
        self._vllm.propose(
            input_batch=step.batch,
            attn_metadata=step.attn_metadata,
            slot_mappings=step.slot_mappings,
            last_hidden_states=step.last_hidden_states,
            aux_hidden_states=step.aux_hidden_states or None,
            num_sampled=step.num_sampled,
            num_rejected=step.num_rejected,
            last_sampled=step.last_sampled,
            next_prefill_tokens=step.next_prefill_tokens,
            temperature=self._speculator.temperature,
            seeds=self._speculator.seeds,
            dp_sync_state=step.dp_sync_state,
            mm_inputs=step.mm_inputs,
            is_profile=step.is_profile,
            num_speculative_tokens=depth,
            **dummy,
        )

    def draft(
        self, step: VerifiedStep, reqs: DraftBatch, timer: AbstractContextManager[None]
    ) -> torch.Tensor:
        """vLLM drafts for the whole batch."""
        with self._speculator.timing(timer):
            self._propose(step, self._depth)
        idx_mapping = reqs.idx_mapping.long()
        if step.batch.has_prefill:
            idx_mapping = idx_mapping.masked_fill(reqs.num_sampled == 0, -1)
        if reqs.batch_idx is None:
            return self._speculator.draft_graphs.build(idx_mapping)
        in_batch = idx_mapping.new_full((step.batch.num_reqs,), -1)
        in_batch.index_copy_(0, reqs.batch_idx, idx_mapping)
        return self._speculator.draft_graphs.build(in_batch)[reqs.batch_idx]

    def _build(self, idx_mapping: torch.Tensor) -> torch.Tensor:
        drafted = Candidates(*(each[: len(idx_mapping)] for each in self._speculator.candidates))
        self.outputs.record_first_tokens(idx_mapping, drafted.token_ids[:, 0, 0])
        if self.outputs.build_trees is None:
            return drafted.token_ids[:, :, 0]
        tokens = idx_mapping.new_empty(len(idx_mapping), self._trees.nodes)
        self.outputs.build_trees(tokens, idx_mapping, drafted)
        return tokens

    def dummy_draft(self, step: VerifiedStep, has_cache: bool) -> None:
        depth = self._depth if step.ranks_draft or not has_cache else 0
        self._propose(step, depth, dummy_run=True, skip_attn_for_dummy_run=not has_cache)
        if not has_cache:
            self._build(step.batch.idx_mapping.new_full((step.batch.num_reqs,), -1).long())

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> TreeGraphs:
        self._vllm.init_cudagraph_manager(cudagraph_mode)
        return TreeGraphs(self._speculator.engine_config, cudagraph_mode, self._trees, self._build)

    def warm_up(self) -> None:
        """Drafting nothing runs no kernel of its own."""

    def capture(self) -> None:
        self._vllm.capture()
        self._speculator.draft_graphs.capture_all()

    def reset_state(self) -> None:
        self._vllm.reset_state()
