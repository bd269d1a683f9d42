"""One draft pass in each step, for the whole batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.dp_utils import dispatch_cg_and_sync_dp
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from dflash_kernels.calibration.state import INDEPENDENT, LATTICE
from dflash_plugin.engine.compat.runner import share_dp_agreement
from dflash_plugin.engine.propose.dflash.backlog import ContextBacklog
from dflash_plugin.engine.propose.dflash.candidates import CandidateSelector
from dflash_plugin.engine.propose.dflash.context_kv import ContextWriter, order_aux_hidden_states
from dflash_plugin.engine.propose.dflash.cudagraph import DraftGraphs
from dflash_plugin.engine.propose.dflash.inputs import BlockBuffers, BlockLayout, Metadata
from dflash_plugin.engine.propose.dflash.kv_transfer import transferring_layers
from dflash_plugin.engine.propose.dflash.model import DFlashDraft
from dflash_plugin.engine.propose.source import DraftBatch, DraftOutputs, VerifiedStep
from dflash_plugin.options.schema import Options


def _public_tokens(step: VerifiedStep) -> torch.Tensor:
    """The batch's, with 0 for a private request's. A shortlist always has that id."""
    batch = step.batch
    tokens, is_private = batch.input_ids[: batch.num_tokens], step.is_private[batch.idx_mapping_np]
    if not is_private.any():
        return tokens
    by_token = is_private.repeat(batch.num_scheduled_tokens)
    return tokens.masked_fill(async_tensor_h2d(by_token, tokens.device), 0)


class DFlashSource:
    outputs: DraftOutputs
    skips_requests = True
    _backlog: ContextBacklog | None = None

    def __init__(self, speculator: DraftModelSpeculator, options: Options) -> None:
        self._speculator = speculator
        self._config = speculator.vllm_config
        self._options = options
        self._query_len = speculator.num_query_per_req
        self._stores_context_only = speculator.speculative_config.prefill_context_kv_only
        self.model: DFlashDraft = speculator.model
        self.block = BlockBuffers(speculator.max_num_reqs, self._query_len, speculator.device)
        self.selector = CandidateSelector(speculator, options, self.block)
        self.top_k = self.selector.top_k
        self.form = LATTICE if self.model.spec.dflash2 else INDEPENDENT

    def update_requests(self, step: SchedulerOutput) -> None:
        if self._backlog is None or self._backlog.is_empty:
            return
        if step.kv_cache_block_copies:  # A request may have left the block that it had.
            self._backlog.clear()
        resumed = (request.req_id for request in step.scheduled_new_reqs)
        for req_id in step.finished_req_ids.union(step.preempted_req_ids or (), resumed):
            if (req_idx := self._speculator.req_states.req_id_to_index.get(req_id)) is not None:
                self._backlog.forget_request(req_idx)

    def repeat_plain_step(self, batch: InputBatch, aux_hidden_states: list[torch.Tensor]) -> bool:
        return self._backlog is not None and self._backlog.add_prepared(batch, aux_hidden_states)

    def update(
        self, step: VerifiedStep, will_draft: bool, timer: AbstractContextManager[None]
    ) -> None:
        batch, backlog, blocks = step.batch, self._backlog, self.layout.group_blocks
        if shortlist := self.selector.head.shortlist:
            for prefix in step.cached_prefixes:
                shortlist.admit(prefix)
            if will_draft or batch.has_prefill:
                shortlist.admit(_public_tokens(step))
        if will_draft:
            if backlog and not backlog.is_empty:
                with timer:
                    backlog.catch_up(batch.idx_mapping_np)
            self.context.locate(step, blocks)
            return
        with transferring_layers(self.model, step.attn_metadata):
            if not (backlog and backlog.add(step, blocks, self._follows_paths(step))):
                self.context.locate(step, blocks)
                self._write_context(step)

    def draft(
        self, step: VerifiedStep, reqs: DraftBatch, timer: AbstractContextManager[None]
    ) -> torch.Tensor:
        num_reqs = len(reqs.idx_mapping)
        graph = self._choose_graph(step, num_reqs)
        if num_reqs < step.batch.num_reqs:
            self.layout.gather_tables(reqs, self._speculator.req_states.num_computed_tokens.gpu)
        with transferring_layers(self.model, step.attn_metadata) if graph else nullcontext():
            self._run_pass(step, reqs, graph, timer)
        return self._speculator.draft_tokens[:num_reqs]

    def dummy_draft(self, step: VerifiedStep, has_cache: bool) -> None:
        if has_cache and not step.ranks_draft:
            return
        if not has_cache:
            self.model.project_context(
                torch.cat(
                    order_aux_hidden_states(self.model, step.batch, step.aux_hidden_states), 1
                )
            )
        if self._stores_context_only:
            return
        # A dummy batch may have more requests than the scheduler would ever give the draft.
        num_reqs = min(step.batch.num_reqs, self._speculator.max_num_tokens // self._query_len)
        if step.dp_sync_state is not None:
            num_reqs = min(num_reqs, step.dp_sync_state.num_reqs)
        if has_cache:
            idle = DraftBatch.first(num_reqs, step, is_idle=True)
            self._run_pass(step, idle, self._choose_graph(step, num_reqs), nullcontext())
        else:
            self._draft_with(None, num_reqs, CUDAGraphMode.NONE)

    def _choose_graph(self, step: VerifiedStep, num_reqs: int) -> BatchExecutionDescriptor | None:
        """Data-parallel ranks reuse the target's agreement on the batch's size."""
        sync, tokens = None, num_reqs * self._query_len
        if step.dp_sync_state is not None:
            sync, tokens = share_dp_agreement(self._speculator, step.dp_sync_state, num_reqs)
        shape, _ = dispatch_cg_and_sync_dp(
            self.graphs,
            num_reqs,
            tokens,
            uniform_token_count=self._query_len,
            dp_size=self._speculator.dp_size,
            dp_rank=self._speculator.dp_rank,
            need_eager=step.is_profile,
            dp_sync_state=sync,
        )
        return shape if shape.cg_mode == CUDAGraphMode.FULL else None

    def _follows_paths(self, step: VerifiedStep) -> bool:
        return self._options.tree_nodes > 0 and step.batch.num_draft_tokens > 0

    def _write_context(self, step: VerifiedStep) -> None:
        features = torch.cat(
            order_aux_hidden_states(self.model, step.batch, step.aux_hidden_states), 1
        )
        self.context.write(features, step.batch.num_tokens, self._follows_paths(step))

    def _run_pass(
        self,
        step: VerifiedStep,
        reqs: DraftBatch,
        graph: BatchExecutionDescriptor | None,
        timer: AbstractContextManager[None],
    ) -> None:
        """Stores the whole batch's context, and drafts for `reqs`."""
        num_reqs, num_tokens = len(reqs.idx_mapping), step.batch.num_tokens
        padded = num_reqs if graph is None else graph.num_reqs
        with timer:
            if graph is not None and num_tokens <= self.graphs.count_context_rows(padded):
                features = self.graphs.features[:num_tokens]
                torch.cat(
                    order_aux_hidden_states(self.model, step.batch, step.aux_hidden_states),
                    1,
                    out=features,
                )
            else:
                self._write_context(step)
            self.layout.fill(reqs, padded, step.last_sampled, self.context.max_position)
            if graph is None:
                metadata = self.layout.metadata_after(reqs, padded)
                self._draft_with(metadata, num_reqs, CUDAGraphMode.NONE)
            else:
                if not self.layout.refreshes_in_graph:
                    self.layout.metadata_after(reqs, padded)
                self.graphs.run_fullgraph(graph)

    def _draft_with(self, metadata: Metadata | None, num_reqs: int, mode: CUDAGraphMode) -> None:
        tokens = num_reqs * self._query_len
        dp_size, across_ranks = self._speculator.dp_size, None
        if dp_size > 1:  # The draft is dense, so each rank may run its own number of rows.
            across_ranks = torch.full((dp_size,), tokens, dtype=torch.int32)
        with set_forward_context(
            metadata,
            self._config,
            num_tokens=tokens,
            num_tokens_across_dp=across_ranks,
            cudagraph_runtime_mode=mode,
            batch_descriptor=BatchDescriptor(num_tokens=tokens),
            slot_mapping=None if metadata is None else self.layout.slot_mappings(num_reqs),
        ):
            self.forward(num_reqs)

    def forward(self, num_reqs: int) -> None:
        """From the block's buffers to `draft_tokens`."""
        block = self.block
        hidden = self.model(block.ids[:num_reqs].flatten(), block.positions[:num_reqs].flatten())
        hidden = hidden.view(num_reqs, self._query_len, -1)[:, -self._options.depth :]
        first_tokens = self.selector.choose(hidden.flatten(0, 1), num_reqs, self.outputs)
        self.outputs.record_first_tokens(block.draft_idx_mapping[:num_reqs], first_tokens)

    def set_attn(
        self, cache_config: KVCacheConfig, tables: BlockTables, kernel_block_sizes: list[int]
    ) -> None:
        self.layout = BlockLayout(
            self._config, self.model, self.block, cache_config, tables, kernel_block_sizes
        )
        paths, max_num_tokens = self._speculator.trees.paths, self._speculator.max_num_tokens
        self.context = ContextWriter(self.model, paths, cache_config, max_num_tokens)
        if self._options.budget == "auto":
            self._backlog = ContextBacklog(self._config, self.model, paths, cache_config)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> DraftGraphs:
        mode = CUDAGraphMode.NONE if self._stores_context_only else cudagraph_mode
        return DraftGraphs(self._config, mode, self.model, self.layout)

    @property
    def graphs(self) -> DraftGraphs:
        return self._speculator.draft_graphs

    def warm_up(self) -> None:
        self.selector.head.warm_up()
        if self._backlog:
            self._backlog.warm_up()

    def capture(self) -> None:
        def prepare(shape: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            return partial(run, shape.num_reqs, self.layout.metadata_for_capture(shape.num_reqs))

        def run(num_reqs: int, metadata: Metadata, mode: CUDAGraphMode) -> None:
            rows = self.graphs.count_context_rows(num_reqs)
            self.context.write(self.graphs.features, rows, self._options.tree_nodes > 0)
            if self.layout.refreshes_in_graph:
                self.layout.refresh(metadata, num_reqs)
            self._draft_with(metadata, num_reqs, mode)

        if self.graphs.needs_capture():
            self.graphs.capture(prepare, "Capturing the draft's CUDA graphs")

    def reset_state(self) -> None:
        if self.selector.head.shortlist:
            self.selector.head.shortlist.reset()
