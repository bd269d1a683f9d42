"""vLLM's model runner, with the budget, trees and our sampler. Its methods follow the step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.compat.runner import (
    DRAFT_TOKENS_HANDLER,
    REJECTION_SAMPLER,
    RunnerHooks,
    find_async_output,
    is_warm_up,
    without_speculator,
)
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.propose.speculator import StepPlan, TreeSpeculator
from dflash_plugin.engine.runner.planner import Planner
from dflash_plugin.engine.runner.pp_runner import PPRunner, TablesAndSlots
from dflash_plugin.engine.runner.timing import start_copy
from dflash_plugin.engine.runner.tree_check import check_chains, find_fault
from dflash_plugin.engine.scheduler.stats import (
    ChainReason,
    DFlashRunnerOutput,
    WorkerStepStats,
    extend,
)
from dflash_plugin.engine.verify.layers import mamba_state
from dflash_plugin.engine.verify.layers.base import TargetLayers
from dflash_plugin.engine.verify.logits_processors import needs_a_chain
from dflash_plugin.engine.verify.sampler import TreeDraftsHandler, TreeSampler, needs_vllm_sampler
from dflash_plugin.engine.verify.tree_batch import TreeBatch
from dflash_plugin.options.presets import only_prefills

Pool = Callable[[], AbstractContextManager[Any]]  # Sleep mode frees what is allocated within it.


class TreeRunner(RunnerHooks, PPRunner):
    speculator: TreeSpeculator
    rejection_sampler: RejectionSampler
    tree_layers: TargetLayers | None = None  # With None, vLLM's own layers verify chains.

    # One step. The speculator's `propose` follows `sample`.

    def follow(self, plan: StepPlan) -> None:
        self.speculator.follow(plan)

    @override
    def prepare_attn(self, input_batch: InputBatch) -> TablesAndSlots:
        tables_and_slots = super().prepare_attn(input_batch)
        if self.tree_layers:
            self.tree_layers.tree.lay_out(input_batch)
        return tables_and_slots

    def after_forward(self) -> None:
        if self.tree_layers and self.execute_model_state:
            self.tree_layers.tree.attn_metadata = self.execute_model_state.attn_metadata

    @override
    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        with without_speculator(self) if self._repeat_plain_step() else nullcontext():
            output = super().sample_tokens(grammar_output)
        self.planner.end_step()
        if pending := find_async_output(output):
            reported = extend(pending.model_runner_output, DFlashRunnerOutput, self._report)
            set_fields(pending, model_runner_output=reported)
        return output

    def _repeat_plain_step(self) -> bool:
        """Whether that is all for the speculator. A connector must see the draft's layers."""
        state, has_connector = self.execute_model_state, self.vllm_config.kv_transfer_config
        if not (self._report.is_repeat and state) or has_connector:
            return False
        return self.speculator.repeat_plain_step(state.input_batch, state.aux_hidden_states or [])

    @override
    def sample(
        self,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        output, num_sampled, num_rejected = super().sample(
            hidden_states, input_batch, grammar_output
        )
        if self.tree_layers:
            self.tree_layers.commit(input_batch, self.block_tables.slot_mappings, num_sampled)
        self._report.verified_rows = input_batch.num_draft_tokens
        if input_batch.num_draft_tokens and self.speculator.options.lookup:
            # vLLM copies the step's output after this, and waits for that.
            self._report.num_ngram_accepted = start_copy(self.speculator.trees.num_ngram_accepted)
            self._report.idx_mapping = input_batch.idx_mapping_np
        return output, num_sampled, num_rejected

    def count_drafted_tokens(self, batch: InputBatch) -> torch.Tensor | None:
        if self._report.is_plain:
            return None
        if not batch.num_draft_tokens:  # With None, vLLM would count all that it had reserved.
            return self._zeros[: batch.num_reqs]
        if self._chain_reason:
            return self.count_verified_tokens(batch)
        return self.speculator.trees.depths[batch.idx_mapping]

    # Requests that leave and arrive.

    @override
    def finish_requests(self, scheduler_output: SchedulerOutput) -> None:
        self.speculator.update_requests(scheduler_output)
        super().finish_requests(scheduler_output)

    @override
    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            req_idx = self.req_states.req_id_to_index[request.req_id]
            self.planner.add_request(req_idx, request.sampling_params)
            if request.req_id not in self.speculator.plan.opted_out:
                self._choose_shape(request.req_id, req_idx)

    def _choose_shape(self, req_id: str, req_idx: int) -> None:
        reason = self._chain_reason
        if reason is None:
            if needs_a_chain(self.sampler, req_idx):
                reason = ChainReason.LOGITS_PROCESSOR
            # An assignment would make the host wait for a GPU.
            self.speculator.trees.branching[req_idx].fill_(reason is None)
        if reason is None or is_warm_up(req_id):
            return
        self._report.chain_reasons.append(reason)
        if reason == ChainReason.LOGITS_PROCESSOR:
            logger.info_once(
                "dflash-plugin verifies chains for requests with custom logits processors."
            )

    @override
    def on_target_weights_replaced(self) -> None:
        super().on_target_weights_replaced()
        self.reset_history()
        self.reset_learnt_state()

    @torch.inference_mode()
    def reset_learnt_state(self) -> None:
        """It describes how well the old draft predicted the old target."""
        self.speculator.reset_state()

    @torch.inference_mode()
    def reset_history(self) -> None:
        if history := self.speculator.history:
            history.clear()

    # Start-up, in vLLM's order.

    def __init__(self, vllm_config: VllmConfig, device: torch.device, runtime_pool: Pool) -> None:
        super().__init__(vllm_config, device)
        self.runtime_pool = runtime_pool
        self._zeros = torch.zeros(self.max_num_reqs, dtype=torch.int64, device=device)
        self._report = WorkerStepStats()
        self._chain_reason: ChainReason | None = None  # For every request.

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        options = self.speculator.options
        if options.tree_nodes:
            DRAFT_TOKENS_HANDLER.replace(TreeDraftsHandler(self.speculator.trees), on=self)
        else:
            self._chain_reason = ChainReason.OPTIONS
        if options.tree_nodes or options.one_state:
            with self.runtime_pool():
                self._attach_layers(self.target_layers())

    def make_planner(self) -> Planner:
        speculator, spec = self.speculator, self.speculative_config
        if not needs_vllm_sampler(self.rejection_sampler, spec):
            may_branch = speculator.options.tree_nodes > 0
            sampler = TreeSampler(self.sampler, spec, speculator.trees, may_branch)
            REJECTION_SAMPLER.replace(sampler, on=self)
        elif speculator.builder:
            speculator.builder.noise.turn_off()
        # An earlier pipeline rank does not know which sampler verifies.
        can_pad = isinstance(self.rejection_sampler, TreeSampler) and not self.use_pp
        return Planner(self.vllm_config, speculator, self.req_states, can_pad)

    def _attach_layers(self, layers: dict[str, AttentionLayerBase]) -> None:
        tree = TreeBatch(self.speculator.trees, self.input_buffers, self.req_states)
        self.tree_layers = TargetLayers(layers, tree)
        if not self.speculator.options.tree_nodes:
            self.tree_layers = self.tree_layers.for_chains(self.vllm_config)
        elif not isinstance(self.rejection_sampler, TreeSampler):
            self._serve_chains(ChainReason.SAMPLER, "vLLM's sampler verifies")
        elif reason := self.tree_layers.unsupported(self.vllm_config):
            self._serve_chains(ChainReason.TARGET, reason)
        if self.tree_layers:
            self.tree_layers.prepare(self)
            self.tree_layers.attach()

    def _serve_chains(self, kind: ChainReason, reason: str) -> None:
        self._chain_reason = kind
        logger.info_once(f"dflash-plugin verifies chains, not trees, because {reason}.")
        self.speculator.trees.branching.fill_(False)
        if self.tree_layers:
            self.tree_layers = self.tree_layers.for_chains(self.vllm_config)

    @override
    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        if self.speculator.options.one_state:
            mamba_state.fit_a_tree(self.vllm_config, self.decode_query_len)
        return super().get_kv_cache_layer_configs()

    @override
    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if self.tree_layers:
            self.tree_layers.bind(self)

    def check_trees(self) -> None:
        """The worker calls this before anything is captured."""
        if only_prefills(vars(self.speculative_config)):
            return
        if layers := self.tree_layers:
            layers.warm_up(self)
        if layers and layers.verifies_trees and (fault := find_fault(self, layers)):
            self._serve_chains(ChainReason.TREE_CHECK, fault)
        if self.tree_layers and not self.tree_layers.verifies_trees:
            check_chains(self, self.tree_layers)

    @override
    def capture_model(self, *args: Any, **kwargs: Any) -> int:
        if self.tree_layers:
            self.tree_layers.tree.expect_any_batch()
        return super().capture_model(*args, **kwargs)

    @override
    def prepare_dummy_attn(
        self, input_batch: InputBatch, valid_state_slots: bool = False
    ) -> TablesAndSlots:
        if self.tree_layers:
            self.tree_layers.tree.lay_out(input_batch)
            self.tree_layers.tree.expect_any_batch()
        return super().prepare_dummy_attn(input_batch, valid_state_slots)


def make_runner(config: VllmConfig, device: torch.device, pool: Pool = nullcontext) -> PPRunner:
    if get_pp_group().is_last_rank:
        return TreeRunner(config, device, pool)
    return PPRunner(config, device)
