"""vLLM's model runner, with trees, our verifier and the budget."""

from typing import Any

import torch
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from dflash_plugin.engine.log import logger
from dflash_plugin.engine.proposer import Proposer
from dflash_plugin.engine.tree_attention import TreeAttention, reason_for_chains
from dflash_plugin.engine.trimming import Trimmer
from dflash_plugin.engine.verifier import TreeVerifier


def _opts_out(params: SamplingParams) -> bool:
    return str((params.extra_args or {}).get("dflash")).lower() in ("0", "0.0", "false")


class TreeRunner(GPUModelRunner):
    speculator: Proposer
    rejection_sampler: RejectionSampler
    tree_attention: TreeAttention | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        proposer, spec = self.speculator, self.speculative_config
        self.trimmer = Trimmer(proposer, self.req_states)
        self._zeros = torch.zeros(self.max_num_reqs, dtype=torch.int64, device=self.device)
        keeps_sampler = (
            type(self.rejection_sampler) is not RejectionSampler
            or self.rejection_sampler.watermark_key is not None
            or spec.rejection_sample_method != "standard"
            or proposer.draft_logits is not None
            or self.sampler.trace_replay_state is not None
        )
        if not keeps_sampler:
            self.rejection_sampler = TreeVerifier(self.sampler, spec, proposer.trees)
        if not proposer.options.tree_nodes:
            return
        layers = {
            name: layer
            for name, layer in self.compilation_config.static_forward_context.items()
            if isinstance(layer, AttentionLayerBase) and name not in proposer.draft_attn_layer_names
        }
        reason = (
            "vLLM's sampler verifies"
            if keeps_sampler
            else reason_for_chains(self.vllm_config, layers)
        )
        if reason:
            logger.info_once(f"dflash-plugin verifies chains, not trees, because {reason}.")
        else:
            self.tree_attention = TreeAttention(
                list(layers.values()), proposer.trees, self.input_buffers.positions
            )

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if self.tree_attention:
            self.tree_attention.bind_caches(self.kv_cache_config)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        proposer = self.speculator
        nodes = (
            proposer.trees.nodes
            if proposer.builder
            else min(proposer.options.depth, proposer.trees.nodes)
        )
        for request in scheduler_output.scheduled_new_reqs:
            state, params = self.req_states.req_id_to_index[request.req_id], request.sampling_params
            limit = 0 if params is None or _opts_out(params) else nodes
            self.trimmer.add_request(state, limit, params)
            if self.tree_attention and params is not None:
                if reason := self._reads_history(state, params):
                    logger.info_once(f"dflash-plugin verifies chains for requests with {reason}.")
                proposer.trees.branching[state] = not reason

    def _reads_history(self, state: int, params: SamplingParams) -> str | None:
        """vLLM's processors take all earlier rows to be the text so far, which needs a chain."""
        penalties = (
            params.repetition_penalty - 1,
            params.frequency_penalty,
            params.presence_penalty,
        )
        has_custom = len(self.sampler.logits_processors) > 3
        reasons = {
            "penalties": any(penalties),
            "bad words": params.bad_words or params.bad_words_token_ids,
            "a grammar": params.structured_outputs is not None,
            "a thinking budget": params.thinking_token_budget is not None,
            "custom logits processors": has_custom and self.sampler.may_mask_logits[state],
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        return super().execute_model(self.trimmer.trim(scheduler_output), *args, **kwargs)

    def prepare_attn(self, input_batch: InputBatch) -> Any:
        tables_and_slots = super().prepare_attn(input_batch)
        if input_batch.num_draft_tokens:
            input_batch.input_ids.clamp_(min=0)  # A tree may be smaller than its rows.
        # With one row each there is nothing to mask, but a graph would run the tree kernel still.
        has_graphs = self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        if self.tree_attention and (input_batch.num_tokens > input_batch.num_reqs or has_graphs):
            self.tree_attention.lay_out(input_batch, self.req_states.prefill_len.gpu)
        return tables_and_slots

    def sample(
        self, hidden_states: torch.Tensor, input_batch: InputBatch, grammar_output: Any
    ) -> Any:
        output, num_sampled, num_rejected = super().sample(
            hidden_states, input_batch, grammar_output
        )
        if self.tree_attention and input_batch.num_draft_tokens:
            self.tree_attention.commit(input_batch, self.block_tables.slot_mappings, num_sampled)
        return output, num_sampled, num_rejected

    def _get_num_drafted_and_verified(self, input_batch: InputBatch) -> Any:
        """With no counts, the scheduler would report every row that it reserved as verified."""
        if input_batch.num_draft_tokens_per_req is not None:
            return super()._get_num_drafted_and_verified(input_batch)
        zeros = self._zeros[: input_batch.num_reqs]
        if not self.speculator.has_proposed:
            return zeros, zeros
        drafted = (self.req_states.draft_tokens[input_batch.idx_mapping] != -1).sum(1)
        return drafted, zeros
