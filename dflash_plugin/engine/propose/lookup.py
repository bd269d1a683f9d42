"""Proposes from each request's own text. It has no weights, no cache and no taps."""

import torch
from typing_extensions import override
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import AttentionMetadata
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from dflash_plugin.engine.config.resolved import is_gpu_path
from dflash_plugin.engine.config.speculative import options_of
from dflash_plugin.engine.propose import start_up
from dflash_plugin.engine.propose.speculator import TreeSpeculator, request_tokens_of
from dflash_plugin.engine.propose.tree_builder import TreeBuilder, Trees


class LookupSpeculator(TreeSpeculator):
    has_draft = False
    builder: TreeBuilder

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        self.options = options_of(vllm_config.speculative_config)
        if is_gpu_path():
            start_up.check_kernels(vllm_config, None, self.options, device)
        max_num_reqs = vllm_config.scheduler_config.max_num_seqs
        temperatures = torch.zeros(max_num_reqs, device=device)
        self.req_tokens = request_tokens_of(req_states, temperatures)
        self.trees = Trees(max_num_reqs, vllm_config.num_speculative_tokens, device)
        self.builder = TreeBuilder(self.trees, self.req_tokens, self.options, 1, is_lattice=True)
        self.draft_attn_layer_names = set()
        start_up.announce_lookup(self.options, self.trees.nodes)

    @property
    def needs_acceptance_samples(self) -> bool:
        return False

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        """Its few kernels are launched while the target runs."""

    @override
    def capture(self) -> None:
        """It has no graphs."""

    @override
    def reset_state(self) -> None:
        self.builder.calibration.reset()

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
        if dummy_run or num_speculative_tokens == 0:
            return self.look_up(input_batch, [])
        if self._has_new_requests:  # vLLM moves this buffer when it adds a request.
            self.req_tokens.temperatures.copy_(temperature)
            self._has_new_requests = False
        split = self.plan.split_batch(input_batch.req_ids, has_lookup=True)
        with self.plan.timer:
            return self.look_up(input_batch, [*split.drafted, *split.looked_up])
