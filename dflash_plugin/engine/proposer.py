"""One draft pass per step, for the whole batch."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm.v1.worker.gpu.dp_utils import DPSyncState, dispatch_cg_and_sync_dp
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState

from dflash_kernels.walk_lattice import walk_lattice
from dflash_plugin.drafting.alarm import CAUSES, AcceptanceAlarm
from dflash_plugin.drafting.texts import Texts
from dflash_plugin.drafting.trees import TreeBuilder, Trees
from dflash_plugin.engine import start_up
from dflash_plugin.engine.block import BlockBuffers, BlockLayout
from dflash_plugin.engine.config import draft_of, options_of
from dflash_plugin.engine.context import ContextWriter, join_taps
from dflash_plugin.engine.head import DraftHead
from dflash_plugin.engine.loading import load_draft, require_weights
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.model import DFlashDraft


class Proposer(DraftModelSpeculator):
    model: DFlashDraft

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device)
        require_weights(vllm_config)
        self.spec, self.options = (
            draft_of(self.speculative_config),
            options_of(self.speculative_config),
        )
        if vllm_config.watermark_config is not None:
            if self.spec.dflash2:
                raise ValueError("DFlash2 drafts cannot be watermarked. Use a DFlash draft.")
            self.options = self.options.plain()
        if device.type == "cuda":
            start_up.check_kernels(vllm_config, self.spec, self.options, device)
        self.use_acceptance_estimator = False  # It assumes a chain; we report probabilities.
        self.num_query_per_req = self.speculative_config.speculator_config.num_query_tokens
        self.draft_tokens.fill_(-1)

        self.texts = Texts(req_states.all_token_ids.gpu, req_states.total_len.gpu, self.temperature)
        self.trees = Trees(self.max_num_reqs, self.num_speculative_steps, device)
        self.alarm = AcceptanceAlarm(self.texts)
        self.builder = None
        if self.options.builds_trees:
            is_lattice = self.spec.dflash2 is not None
            self.builder = TreeBuilder(
                self.trees, self.texts, self.options, self._candidates, is_lattice
            )
        self.block = BlockBuffers(self.max_num_reqs, self.num_query_per_req, device)
        self.first_tokens = torch.zeros(self.max_num_reqs, dtype=torch.int64, device=device)
        self._written_ids = None
        if self.use_draft_logits and self.spec.dflash2:
            shape = (self.max_num_reqs, self.options.depth, self._candidates)
            self._written_ids = torch.zeros(shape, dtype=torch.int64, device=device)
        self.graphs: CudaGraphManager = None

        # The runner's budget turns the pass off, and reads what the last one took on the host.
        self.runs_draft, self.draft_seconds = True, 0.0
        self.has_proposed = False  # In the last step, by the draft or by lookup.
        self._has_new_requests = True

    @property
    def _candidates(self) -> int:
        if self.spec.dflash2:
            return self.spec.dflash2.selector_top_k
        if self.options.tree_nodes:
            return min(
                self.options.tree_nodes,
                16 if self.options.tree_nodes < 64 else 32,
                self.spec.draft_vocab_size,
            )
        return min(8, self.spec.draft_vocab_size) if self.options.lookup else 1

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        draft = load_draft(self.vllm_config, target_model)
        self.head = DraftHead(draft, self.options.draft_head, self._candidates)
        return draft

    def _validate_local_argmax_reduction(self) -> None:
        """Greedy drafts are always reduced locally."""
        if self.use_local_argmax_reduction and self.use_draft_logits:
            raise ValueError("use_local_argmax_reduction needs draft_sample_method 'greedy'.")

    def draft_logits_spec(self, vllm_config: VllmConfig) -> tuple[torch.dtype, float]:
        return (
            (torch.float32, -torch.inf)
            if self.spec.dflash2
            else super().draft_logits_spec(vllm_config)
        )

    def set_attn(
        self,
        model_state: Any,
        kv_cache_config: KVCacheConfig,
        block_tables: BlockTables,
        target_input_buffers: Any,
        target_attn_groups: Any,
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
        self.context = ContextWriter(self.model, kv_cache_config, self.max_num_tokens)
        start_up.announce(self.model, self.options, self.trees.nodes, kv_cache_config)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        is_wanted = cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
        if is_wanted and not self.layout.supports_graphs:
            logger.warning(
                "dflash-plugin drafts eagerly: its attention backend cannot be captured."
            )
        is_on = is_wanted and self.layout.supports_graphs
        self.graphs = CudaGraphManager(
            self.vllm_config,
            self.device,
            CUDAGraphMode.FULL_DECODE_ONLY if is_on else CUDAGraphMode.NONE,
            decode_query_lens={self.num_query_per_req: self.max_num_reqs},
        )

    def capture(self) -> None:
        def prepare(batch: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            self.layout.fill_for_capture()
            bounds = torch.full((batch.num_reqs,), self.max_model_len, dtype=torch.int32)
            metadata = self.layout.metadata(bounds, batch.num_reqs, for_capture=True)
            across_ranks = torch.full((self.dp_size,), batch.num_tokens, dtype=torch.int32)
            return partial(
                self._run, batch.num_reqs, metadata, across_ranks if self.dp_size > 1 else None
            )

        if self.graphs.needs_capture():
            self.graphs.capture(prepare, "Capturing the draft's CUDA graphs")

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        self._has_new_requests = True
        self.alarm.forget(req_index)
        if self.builder:
            self.builder.calibration.forget(req_index)
            self.trees.probs[req_index] = 0

    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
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
        mm_inputs: Any = None,
        is_profile: bool = False,
        num_speculative_tokens: int | None = None,
    ) -> torch.Tensor:
        batch, requests = input_batch, input_batch.num_reqs
        features = join_taps(self.model, aux_hidden_states, batch.num_tokens)
        had_proposed, self.has_proposed, self.draft_seconds = self.has_proposed, False, 0.0
        if skip_attn_for_dummy_run:  # The memory profile, before there is a cache.
            self.model.project_context(features)
            self._run(requests, None, None, CUDAGraphMode.NONE)
            return self.draft_tokens[:requests]

        if dummy_run:  # As on an idle rank: the same work and collectives, and no writes.
            requests = min(requests, dp_sync_state.num_reqs) if dp_sync_state else requests
            num_sampled = torch.zeros_like(num_sampled)
            self.context.locate_nowhere()
        else:
            paths, pagings = self.trees.paths, self.layout.pagings
            self.context.locate(batch, num_sampled, num_rejected, paths, pagings)
            is_resting = num_speculative_tokens == 0 or not self.runs_draft
            if self.head.shortlist and (batch.has_prefill or not is_resting):
                self.head.shortlist.admit(batch.input_ids[: batch.num_tokens])
        self.context.write(features, bool(self.options.tree_nodes and batch.num_draft_tokens))
        if num_speculative_tokens == 0 or (
            dummy_run and dp_sync_state and dp_sync_state.skip_drafts
        ):
            if had_proposed:
                self.trees.probs.zero_()
            return self.draft_tokens[:requests]

        self.has_proposed = True
        if self._has_new_requests:  # vLLM moves these buffers when it adds a request.
            self.temperature.copy_(temperature)
            self.seeds.copy_(seeds)
            self._has_new_requests = False
        shape, across_ranks = self._dispatch(requests, dp_sync_state, is_profile)
        is_graph = shape.cg_mode == CUDAGraphMode.FULL
        padded = shape.num_reqs if is_graph else requests
        self.layout.fill(
            batch, requests, padded, num_sampled, num_rejected, last_sampled.flatten(),
            self.context.max_position,
        )  # fmt: skip
        if not self.runs_draft and self.options.lookup:
            self.look_up(requests)
            return self.draft_tokens[:requests]

        started = time.perf_counter()
        metadata = self.layout.metadata_after(batch, requests, padded)
        if is_graph:
            self.graphs.run_fullgraph(shape)
        else:
            self._run(requests, metadata, across_ranks, CUDAGraphMode.NONE)
        self.draft_seconds = time.perf_counter() - started
        rate = self.alarm.observe(self.block.drafting[:requests], self.first_tokens[:requests])
        if rate is not None:
            start_up.warn_once_per_engine(
                f"dflash-plugin: acceptance is near zero ({rate:.0%} of the draft's first tokens "
                f"are right). {CAUSES}"
            )
        return self.draft_tokens[:requests]

    def _dispatch(
        self, requests: int, target_sync: DPSyncState | None, is_profile: bool
    ) -> tuple[BatchExecutionDescriptor, torch.Tensor | None]:
        """Choose a graph. Data-parallel ranks reuse the target's agreement on the batch's size."""
        rows = self.num_query_per_req
        sync, tokens = None, requests * rows
        if target_sync is not None:
            sync, tokens = self._build_uniform_batch_dp_sync(target_sync, requests, rows)
        shape, sync = dispatch_cg_and_sync_dp(
            self.graphs, requests, tokens, rows, self.dp_size, self.dp_rank,
            need_eager=is_profile, dp_sync_state=sync,
        )  # fmt: skip
        # The draft is dense, so without a graph each rank may run its own number of rows.
        return shape, sync and torch.full_like(sync.num_tokens_across_dp, requests * rows)

    def _run(
        self, requests: int, metadata: Any, across_ranks: torch.Tensor | None, mode: CUDAGraphMode
    ) -> None:
        tokens = requests * self.num_query_per_req
        with set_forward_context(
            metadata,
            self.vllm_config,
            num_tokens=tokens,
            num_tokens_across_dp=across_ranks,
            cudagraph_runtime_mode=mode,
            batch_descriptor=BatchDescriptor(num_tokens=tokens),
            slot_mapping=metadata and self.layout.slot_mappings(requests),
        ):
            self.draft(requests)

    def look_up(self, requests: int) -> None:
        assert self.builder is not None
        self.builder.build_from_lookup(self.draft_tokens[:requests], self.block.drafting[:requests])

    def draft(self, requests: int) -> None:
        """From the block's buffers to `draft_tokens`. This is what a graph holds."""
        depth, drafting = self.options.depth, self.block.drafting[:requests]
        inputs, tokens = self.block.ids[:requests], self.draft_tokens[:requests]
        hidden = self.model(inputs.flatten(), self.block.positions[:requests].flatten())
        hidden = hidden.view(requests, self.num_query_per_req, -1)[:, -depth:].flatten(0, 1)
        selector = self.model.model.candidate_selector
        if self.draft_logits is not None and selector is None:
            tokens[:, :depth] = self._sample(hidden, drafting).view(requests, depth)
            self.first_tokens[:requests] = tokens[:, 0]
            return

        ids, scores = self.head.candidates(hidden, as_log_probs=bool(self.builder and not selector))
        ids, scores = ids.view(requests, depth, -1), scores.view(requests, depth, -1)
        self.first_tokens[:requests] = ids[:, 0, 0]
        if selector:
            scores = selector(hidden, ids, scores, inputs[:, 0])
        if self.builder:
            edges = scores.softmax(-1) if selector else scores.exp()[:, :, None]
            self.builder.build(tokens, drafting, ids, edges)
            if self.enable_adaptive_verification:  # vLLM ranks nodes by the running product.
                probs = self.trees.probs[drafting]
                before = torch.nn.functional.pad(probs[:, :-1], (1, 0), value=1).clamp(min=1e-30)
                self.draft_token_confidence_probs[:requests] = probs / before
        elif selector:
            walk_lattice(
                tokens, scores, ids, drafting, self.temperature, self.seeds, self.texts.lengths,
                self.draft_logits and self.draft_logits.values, self._written_ids,
            )  # fmt: skip
        else:
            tokens[:, :depth] = ids[:, :, 0]

    def _sample(self, hidden: torch.Tensor, drafting: torch.Tensor) -> torch.Tensor:
        """Draw each token from the draft, and keep its logits for vLLM's rejection sampler."""
        depth, requests = self.options.depth, len(drafting)
        steps = torch.arange(depth, dtype=torch.int32, device=self.device)
        positions = self.block.positions[:requests, :1] + steps  # Of the token before each.
        return self.sample_draft(
            hidden, positions.flatten(), drafting[:, None].expand(-1, depth).flatten(),
            self.temperature, self.seeds, steps.repeat(requests), self.draft_logits,
            num_steps=depth,
        )  # fmt: skip
