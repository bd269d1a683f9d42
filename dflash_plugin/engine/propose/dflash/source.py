"""One draft pass per step, for the whole batch."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from typing_extensions import override
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.dp_utils import DPSyncState, dispatch_cg_and_sync_dp
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_states.interface import ModelState
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

from dflash_plugin.engine.compat.runner import SpeculatorHooks, share_dp_agreement
from dflash_plugin.engine.config.resolved import is_gpu_path
from dflash_plugin.engine.config.speculative import draft_of, options_of
from dflash_plugin.engine.propose import start_up
from dflash_plugin.engine.propose.acceptance_monitor import CAUSES, AcceptanceMonitor
from dflash_plugin.engine.propose.dflash.candidates import CandidateSelector
from dflash_plugin.engine.propose.dflash.context_kv import ContextWriter, order_aux_hidden_states
from dflash_plugin.engine.propose.dflash.cudagraph import DraftGraphs
from dflash_plugin.engine.propose.dflash.inputs import (
    BlockBuffers,
    BlockLayout,
    DraftBatch,
    Metadata,
)
from dflash_plugin.engine.propose.dflash.kv_transfer import transferring_layers
from dflash_plugin.engine.propose.dflash.loading import load_draft, require_weights
from dflash_plugin.engine.propose.dflash.model import DFlashDraft
from dflash_plugin.engine.propose.speculator import TreeSpeculator, request_tokens_of
from dflash_plugin.engine.propose.step_plan import BatchSplit
from dflash_plugin.engine.propose.tree_builder import Trees


class DFlashSource(TreeSpeculator, SpeculatorHooks, DraftModelSpeculator):
    has_draft = True
    model: DFlashDraft
    graphs: DraftGraphs

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device)
        require_weights(vllm_config)
        spec = draft_of(self.speculative_config)
        self.options = options_of(self.speculative_config)
        if vllm_config.watermark_config is not None:
            if spec.dflash2:
                raise ValueError("DFlash2 drafts cannot be watermarked. Use a DFlash draft.")
            self.options = self.options.plain()
        if is_gpu_path():
            start_up.check_kernels(vllm_config, spec, self.options, device)
        self.num_query_per_req = self.speculative_config.speculator_config.num_query_tokens
        self.draft_tokens.fill_(-1)

        self.req_tokens = request_tokens_of(req_states, self.temperature)
        self.trees = Trees(self.max_num_reqs, self.num_speculative_steps, device)
        self.block = BlockBuffers(self.max_num_reqs, self.num_query_per_req, device)
        self.monitor = AcceptanceMonitor(self.req_tokens)
        self._num_computed_tokens = req_states.num_computed_tokens.gpu

    @override
    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        return load_draft(self.vllm_config, target_model)

    @override
    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        self.selector = CandidateSelector(
            self, self.options, self.block, self.trees, self.req_tokens
        )
        self.builder = self.selector.builder

    @property
    def needs_acceptance_samples(self) -> bool:
        return not self.monitor.has_enough_samples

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
        self.layout = BlockLayout(
            self.vllm_config,
            self.model,
            self.block,
            kv_cache_config,
            block_tables,
            kernel_block_sizes,
        )
        self.attn_groups = self.layout.attn_groups
        self.context = ContextWriter(self.model, self.trees, kv_cache_config, self.max_num_tokens)
        resolved = replace(self.options, block_layout=self.layout.name)
        start_up.announce(self.model, resolved, self.trees.nodes, kv_cache_config)

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        self.graphs = DraftGraphs(self.vllm_config, cudagraph_mode, self.model, self.layout)

    @override
    def capture(self) -> None:
        def prepare(shape: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            return partial(run, shape.num_reqs, self.layout.metadata_for_capture(shape.num_reqs))

        def run(num_reqs: int, metadata: Metadata, mode: CUDAGraphMode) -> None:
            rows = self.graphs.count_context_rows(num_reqs)
            self.context.write(self.graphs.features, rows, self.options.tree_nodes > 0)
            if self.layout.refreshes_in_graph:
                self.layout.refresh(metadata, num_reqs)
            self._draft_with(metadata, num_reqs, mode)

        if self.graphs.needs_capture():
            self.graphs.capture(prepare, "Capturing the draft's CUDA graphs")

    @override
    def reset_state(self) -> None:
        self.monitor.reset()
        if self.builder:
            self.builder.calibration.reset()
        if self.selector.head.shortlist:
            self.selector.head.shortlist.reset()

    @override
    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self.monitor.forget_request(req_index)

    @override
    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: Metadata,
        slot_mappings: dict[str, torch.Tensor],
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor],
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        next_prefill_tokens: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        dp_sync_state: DPSyncState | None = None,
        dummy_run: bool = False,
        skip_attn_for_dummy_run: bool = False,
        mm_inputs: tuple[list[torch.Tensor], torch.Tensor] | None = None,
        is_profile: bool = False,
        num_speculative_tokens: int | None = None,
    ) -> torch.Tensor:
        batch, anchors = input_batch, last_sampled.flatten()
        aux_hidden_states = order_aux_hidden_states(self.model, aux_hidden_states, batch.num_tokens)
        if dummy_run:  # As on an idle rank: the same work and collectives, and no writes.
            num_reqs = self._count_dummy_requests(batch.num_reqs, dp_sync_state)
            is_skipped = dp_sync_state is not None and dp_sync_state.skip_drafts
            if skip_attn_for_dummy_run:  # The memory profile, before there is a cache.
                self.model.project_context(torch.cat(aux_hidden_states, 1))
                self._draft_with(None, num_reqs, CUDAGraphMode.NONE)
            elif self.plan.runs_draft and not is_skipped:
                idle = DraftBatch.first(
                    num_reqs, batch, torch.zeros_like(num_sampled), num_rejected
                )
                graph = self._choose_graph(num_reqs, dp_sync_state, is_profile)
                self._run_pass(batch, aux_hidden_states, idle, anchors, graph)
            return self.draft_tokens[:num_reqs]

        split = self.plan.split_batch(batch.req_ids, self.options.lookup)
        if num_speculative_tokens == 0:
            split = BatchSplit([], [])
        with self.plan.timer:
            self.context.locate(batch, num_sampled, num_rejected, self.layout.group_blocks)
            self._take_in(batch, temperature, seeds, will_draft=bool(split.drafted))
            if not split.drafted:
                with transferring_layers(self.model, attn_metadata):
                    self._write_context(batch, aux_hidden_states)
                return self.look_up(batch, split.looked_up)
            draft_batch = DraftBatch.first(batch.num_reqs, batch, num_sampled, num_rejected)
            graph = self._choose_graph(len(split.drafted), dp_sync_state, is_profile)
            with transferring_layers(self.model, attn_metadata) if graph else nullcontext():
                return self._propose_for(
                    split, batch, aux_hidden_states, draft_batch, anchors, graph
                )

    def _propose_for(
        self,
        split: BatchSplit,
        batch: InputBatch,
        aux_hidden_states: list[torch.Tensor],
        draft_batch: DraftBatch,
        anchors: torch.Tensor,
        graph: BatchExecutionDescriptor | None,
    ) -> torch.Tensor:
        """`draft_batch` is the whole batch, of which the pass may take only some."""
        drafted, looked_up = split
        if len(drafted) == batch.num_reqs:
            return self._run_pass(batch, aux_hidden_states, draft_batch, anchors, graph)
        index = async_tensor_h2d(drafted, self.device, torch.int64)
        draft_batch = draft_batch.select(drafted, index)
        self.layout.gather_tables(draft_batch, self._num_computed_tokens)
        tokens = self._run_pass(batch, aux_hidden_states, draft_batch, anchors, graph)
        return self.look_up(batch, looked_up).index_copy_(0, index, tokens)

    def _count_dummy_requests(self, num_reqs: int, target_sync: DPSyncState | None) -> int:
        """A dummy batch may have more requests than the scheduler would ever give the draft."""
        num_reqs = min(num_reqs, self.max_num_tokens // self.num_query_per_req)
        return num_reqs if target_sync is None else min(num_reqs, target_sync.num_reqs)

    def _take_in(
        self, batch: InputBatch, temperature: torch.Tensor, seeds: torch.Tensor, will_draft: bool
    ) -> None:
        if self._has_new_requests:  # vLLM moves these buffers when it adds a request.
            self.temperature.copy_(temperature)
            self.seeds.copy_(seeds)
            self._has_new_requests = False
        if self.selector.head.shortlist and (will_draft or batch.has_prefill):
            self.selector.head.shortlist.admit(batch.input_ids[: batch.num_tokens])

    def _choose_graph(
        self, num_reqs: int, target_sync: DPSyncState | None, is_profile: bool
    ) -> BatchExecutionDescriptor | None:
        """Data-parallel ranks reuse the target's agreement on the batch's size."""
        sync, tokens = None, num_reqs * self.num_query_per_req
        if target_sync is not None:
            sync, tokens = share_dp_agreement(self, target_sync, num_reqs)
        shape, _ = dispatch_cg_and_sync_dp(
            self.graphs,
            num_reqs,
            tokens,
            uniform_token_count=self.num_query_per_req,
            dp_size=self.dp_size,
            dp_rank=self.dp_rank,
            need_eager=is_profile,
            dp_sync_state=sync,
        )
        return shape if shape.cg_mode == CUDAGraphMode.FULL else None

    def _write_context(self, batch: InputBatch, aux_hidden_states: list[torch.Tensor]) -> None:
        follows_paths = self.options.tree_nodes > 0 and batch.num_draft_tokens > 0
        self.context.write(torch.cat(aux_hidden_states, 1), batch.num_tokens, follows_paths)

    def _run_pass(
        self,
        batch: InputBatch,
        aux_hidden_states: list[torch.Tensor],
        draft_batch: DraftBatch,
        anchors: torch.Tensor,
        graph: BatchExecutionDescriptor | None,
    ) -> torch.Tensor:
        """Stores the whole batch's context, and returns the members' proposals."""
        num_reqs = len(draft_batch.idx_mapping)
        padded = num_reqs if graph is None else graph.num_reqs
        if graph is not None and batch.num_tokens <= self.graphs.count_context_rows(padded):
            torch.cat(aux_hidden_states, 1, out=self.graphs.features[: batch.num_tokens])
        else:
            self._write_context(batch, aux_hidden_states)
        with self.plan.draft_timer:
            self.layout.fill(draft_batch, padded, anchors, self.context.max_position)
            if graph is None:
                metadata = self.layout.metadata_after(draft_batch, padded)
                self._draft_with(metadata, num_reqs, CUDAGraphMode.NONE)
            else:
                if not self.layout.refreshes_in_graph:
                    self.layout.metadata_after(draft_batch, padded)
                self.graphs.run_fullgraph(graph)
        self._poll_monitor()
        return self.draft_tokens[:num_reqs]

    def _poll_monitor(self) -> None:
        rate = self.monitor.poll() if self._is_serving else None
        if rate is not None:
            start_up.warn_once_per_engine(
                f"dflash-plugin: acceptance is near zero ({rate:.0%} of the draft's first tokens "
                f"are right). {CAUSES}"
            )

    def _draft_with(self, metadata: Metadata | None, num_reqs: int, mode: CUDAGraphMode) -> None:
        tokens = num_reqs * self.num_query_per_req
        across_ranks = None
        if self.dp_size > 1:  # The draft is dense, so each rank may run its own number of rows.
            across_ranks = torch.full((self.dp_size,), tokens, dtype=torch.int32)
        with set_forward_context(
            metadata,
            self.vllm_config,
            num_tokens=tokens,
            num_tokens_across_dp=across_ranks,
            cudagraph_runtime_mode=mode,
            batch_descriptor=BatchDescriptor(num_tokens=tokens),
            slot_mapping=None if metadata is None else self.layout.slot_mappings(num_reqs),
        ):
            self.draft(num_reqs)

    def draft(self, num_reqs: int) -> None:
        """From the block's buffers to `draft_tokens`."""
        block = self.block
        hidden = self.model(block.ids[:num_reqs].flatten(), block.positions[:num_reqs].flatten())
        hidden = hidden.view(num_reqs, self.num_query_per_req, -1)[:, -self.options.depth :]
        first_tokens = self.selector.choose(hidden.flatten(0, 1), num_reqs)
        self.monitor.record(block.draft_idx_mapping[:num_reqs], first_tokens)
