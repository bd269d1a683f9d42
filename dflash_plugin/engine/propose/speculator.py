"""Proposes each request's next tree, from a draft's candidates and from lookup."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

import numpy as np
import torch
from typing_extensions import override
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionMetadata
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator, DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState

from dflash_kernels.calibration.state import INDEPENDENT
from dflash_kernels.op import Op
from dflash_plugin.engine.compat.runner import is_warm_up
from dflash_plugin.engine.config.resolved import is_gpu_path, options_of
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.propose.acceptance_monitor import AcceptanceMonitor
from dflash_plugin.engine.propose.history import History
from dflash_plugin.engine.propose.kernel_check import check_kernels
from dflash_plugin.engine.propose.lookup import Lookup
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from dflash_plugin.engine.propose.source import DraftBatch, DraftOutputs, DraftSource, VerifiedStep
from dflash_plugin.engine.propose.tree_builder import TreeBuilder, Trees
from dflash_plugin.engine.propose.tree_graphs import TreeGraphs
from dflash_plugin.engine.ranks import log_once_per_engine
from dflash_plugin.engine.scheduler.history import PUBLIC_SCOPE, Answer, update_in

Part = Literal["catch_up", "proposing", "draft"]  # Of a step. The others lie within proposing.


class StepPlan(NamedTuple):
    """What the budget asks of the proposals with which a step ends."""

    runs_draft: bool = True
    skipped: frozenset[str] = frozenset()  # Requests that stay out of the draft pass.
    opted_out: frozenset[str] = frozenset()
    timing: Callable[[Part], AbstractContextManager[None]] = lambda _: nullcontext()


class TreeSpeculator(BaseSpeculator):
    """As it is, it serves lookup alone. A subclass loads a draft, and calls `use_source`."""

    source: DraftSource | None = None
    monitor: AcceptanceMonitor | None = None
    builder: TreeBuilder | None = None  # None for a plain chain from the draft.
    # vLLM looks for these among a speculator's attributes, to free what it captured for profiling.
    draft_graphs: CudaGraphManager | None = None
    lookup_graphs: TreeGraphs | None = None
    plan = StepPlan()
    _scopes: dict[str, int]  # Of the requests that arrive in this step.
    _is_private: np.ndarray
    _cached_prefixes: list[torch.Tensor]
    _has_new_requests = True
    _is_serving = False  # Until the first real request, all text is synthetic.

    @override
    @torch.inference_mode()
    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, AttentionMetadata],
        slot_mappings: dict[str, torch.Tensor],
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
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
        is_skipped = num_speculative_tokens == 0 or (dp_sync_state and dp_sync_state.skip_drafts)
        step = VerifiedStep(
            batch=input_batch,
            attn_metadata=attn_metadata,
            slot_mappings=slot_mappings,
            last_hidden_states=last_hidden_states,
            aux_hidden_states=aux_hidden_states or [],
            num_sampled=num_sampled,
            num_rejected=num_rejected,
            last_sampled=last_sampled.flatten(),
            next_prefill_tokens=next_prefill_tokens,
            mm_inputs=mm_inputs,
            dp_sync_state=dp_sync_state,
            is_profile=is_profile,
            ranks_draft=self.plan.runs_draft and not is_skipped,
            is_private=self._is_private,
            cached_prefixes=self._cached_prefixes,
        )
        if dummy_run:
            if self.source:
                self.source.dummy_draft(step, has_cache=not skip_attn_for_dummy_run)
            return self._look_up(input_batch, [])
        self._cached_prefixes = []
        drafted, looked_up = self._split([] if num_speculative_tokens == 0 else input_batch.req_ids)
        with self.plan.timing("proposing"):
            self._copy_sampling_params(temperature, seeds)
            if self.source:
                self.source.update(step, bool(drafted), self.plan.timing("catch_up"))
            if not drafted:
                return self._look_up(input_batch, looked_up)
            reqs = DraftBatch.first(input_batch.num_reqs, step)
            if len(drafted) == input_batch.num_reqs:
                return self._draft(step, reqs)
            index = async_tensor_h2d(drafted, num_sampled.device, torch.int64)
            tokens = self._draft(step, reqs.select(drafted, index))
            return self._look_up(input_batch, looked_up).index_copy_(0, index, tokens)

    @torch.inference_mode()
    def repeat_plain_step(self, batch: InputBatch, aux_hidden_states: list[torch.Tensor]) -> bool:
        """For a plain step of the last one's requests. False if it needs `propose` after all."""
        return self.source is None or self.source.repeat_plain_step(batch, aux_hidden_states)

    def _split(self, req_ids: list[str]) -> tuple[list[int], list[int]]:
        """The batch_idx of each request that the draft serves, and of each that lookup does."""
        drafted, looked_up = [], []
        for batch_idx, req_id in enumerate(req_ids):
            if req_id in self.plan.opted_out:
                continue
            if self.source and self.plan.runs_draft and req_id not in self.plan.skipped:
                drafted.append(batch_idx)
            elif self.options.lookup:
                looked_up.append(batch_idx)
        return drafted, looked_up

    def _copy_sampling_params(self, temperature: torch.Tensor, seeds: torch.Tensor) -> None:
        if self._has_new_requests:  # vLLM moves these buffers when it adds a request.
            self.temperature.copy_(temperature)
            self.seeds.copy_(seeds)
            self._has_new_requests = False

    def _draft(self, step: VerifiedStep, reqs: DraftBatch) -> torch.Tensor:
        assert self.source and self.monitor
        tokens = self.source.draft(step, reqs, self.plan.timing("draft"))
        if self._is_serving and (warning := self.monitor.poll()):
            log_once_per_engine(logger.warning_once, warning)
        return tokens

    def _look_up(self, batch: InputBatch, batch_idx: list[int]) -> torch.Tensor:
        """The batch's proposals: lookup's for `batch_idx`, and none for the others."""
        graphs = self.lookup_graphs
        if graphs and len(batch_idx) == batch.num_reqs:
            return graphs.build(batch.idx_mapping)
        tokens = batch.idx_mapping.new_full((batch.num_reqs, self.trees.nodes), -1)
        if graphs and batch_idx:
            index = async_tensor_h2d(batch_idx, tokens.device, torch.int64)
            tokens.index_copy_(0, index, graphs.build(batch.idx_mapping[index]))
        return tokens

    def follow(self, plan: StepPlan) -> None:
        """vLLM calls `propose`, so the plan cannot be one of its arguments."""
        self.plan = plan

    @property
    def needs_acceptance_samples(self) -> bool:
        """Whether the draft must run, so that the monitor can rate it."""
        return self.monitor is not None and not self.monitor.has_enough_samples

    @property
    def lookup(self) -> Lookup | None:
        return self.builder.lookup if self.builder else None

    @property
    def history(self) -> History | None:
        return self.lookup.history if self.lookup else None

    def update_requests(self, step: SchedulerOutput) -> None:
        """Before vLLM removes the requests that have left, and adds those that arrive."""
        if self.source:
            self.source.update_requests(step)
        update = update_in(step)
        self._scopes = update.scopes
        if history := self.history:
            if update.clears:
                history.clear()
            history.finish(step.finished_req_ids, update.answers)
        if lookup := self.lookup:
            for req_id in step.finished_req_ids.union(step.preempted_req_ids or ()):
                if (req_idx := self.req_states.req_id_to_index.get(req_id)) is not None:
                    lookup.predictions.remove_request(req_idx)

    @override
    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        if not self._is_serving and not is_warm_up(new_req_data.req_id):
            self._is_serving = True
            self.reset_state()
        self._has_new_requests = True
        req_id = new_req_data.req_id
        scope = 0 if req_id in self.plan.opted_out else self._scopes.get(req_id, 0)
        self._is_private[req_index] = scope != PUBLIC_SCOPE
        if scope == PUBLIC_SCOPE and (num_cached := new_req_data.num_computed_tokens):
            self._cached_prefixes.append(self.req_tokens.all_token_ids[req_index, :num_cached])
        if self.history:
            self.history.add_request(req_id, req_index, scope)
        if self.lookup:
            self.lookup.predictions.add_request(req_index, new_req_data)
        if self.builder:
            self.builder.forget_request(req_index)
        if self.monitor:
            self.monitor.forget_request(req_index)

    # Start-up, in vLLM's order.

    def __init__(
        self,
        vllm_config: VllmConfig,
        device: torch.device,
        req_states: RequestState,
        draft_ops: tuple[Op, ...] = (),
    ) -> None:
        """`draft_ops` are the kernels of a subclass's source."""
        self._config = vllm_config
        self.options = options_of(vllm_config.speculative_config)
        if is_gpu_path():
            check_kernels(vllm_config, draft_ops, self.options, device)
        max_num_reqs = vllm_config.scheduler_config.max_num_seqs
        self.temperature = torch.zeros(max_num_reqs, dtype=torch.float32, device=device)
        self.seeds = torch.zeros(max_num_reqs, dtype=torch.int64, device=device)
        self._scopes = {}
        self._cached_prefixes = []
        self._is_private = np.zeros(max_num_reqs, dtype=bool)
        self.req_states = req_states
        self.req_tokens = RequestTokens(
            all_token_ids=req_states.all_token_ids.gpu,
            total_len=req_states.total_len.gpu,
            temperatures=self.temperature,
            seeds=self.seeds,
            vocab_size=req_states.vocab_size,
        )
        self.trees = Trees(max_num_reqs, vllm_config.num_speculative_tokens, device)
        if not isinstance(self, DraftModelSpeculator):
            self.builder = TreeBuilder(self.trees, self.req_tokens, self.options, 1, INDEPENDENT)
            self.announce("no draft")

    def use_source(self, source: DraftSource) -> None:
        self.source = source
        self.monitor = AcceptanceMonitor(self.req_tokens)
        if self.options.builds_trees:
            self.builder = TreeBuilder(
                self.trees,
                self.req_tokens,
                self.options,
                source.top_k,
                source.form,
                self._config.model_config.use_fp64_gumbel,
            )
        source.outputs = DraftOutputs(
            self.builder.build if self.builder else None, self.monitor.record
        )

    def announce(self, draft: str, details: str = "") -> None:
        options = self.options
        log_once_per_engine(
            logger.info_once,
            f"dflash-plugin active: {draft}, up to {self.trees.nodes} verified, "
            f"tree_nodes={options.tree_nodes}, lookup={str(options.lookup).lower()}, "
            f"budget={options.budget}, p_min={options.p_min}, n_min={options.n_min}, "
            f"shared_noise={str(options.shared_noise).lower()}{details}",
        )

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        if self.source:
            self.draft_graphs = self.source.init_cudagraph_manager(cudagraph_mode)
        if self.builder and self.options.lookup:
            self.lookup_graphs = TreeGraphs(
                self._config, cudagraph_mode, self.trees, self.builder.look_up
            )

    @torch.inference_mode()
    def warm_up(self) -> None:
        """vLLM's own warm-up never skips the draft, and its batches have only a few sizes."""
        if self.source:
            self.source.warm_up()
        if self.history:
            self.history.write([(PUBLIC_SCOPE, Answer([], [0]))])
            self.history.clear()
        if self.builder and self.options.lookup:
            self.builder.look_up(self.seeds.new_full((1,), -1))

    @override
    def capture(self) -> None:
        if self.source:
            self.source.capture()
        if self.lookup_graphs:
            self.lookup_graphs.capture_all()

    @override
    def reset_state(self) -> None:
        if self.builder:
            self.builder.reset()
        if self.source and self.monitor:
            self.source.reset_state()
            self.monitor.reset()
