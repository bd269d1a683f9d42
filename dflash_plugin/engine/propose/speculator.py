"""What the runner and the budget need of a proposer, with a draft or without."""

from abc import abstractmethod
from typing import ClassVar

import torch
from typing_extensions import override
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState

from dflash_plugin.engine.compat.runner import is_warm_up
from dflash_plugin.engine.propose.step_plan import StepPlan
from dflash_plugin.engine.propose.token_ids import RequestTokens
from dflash_plugin.engine.propose.tree_builder import TreeBuilder, Trees
from dflash_plugin.options.schema import Options


def request_tokens_of(req_states: RequestState, temperatures: torch.Tensor) -> RequestTokens:
    tokens, total_len = req_states.all_token_ids.gpu, req_states.total_len.gpu
    return RequestTokens(tokens, total_len, temperatures, req_states.vocab_size)


class TreeSpeculator(BaseSpeculator):
    has_draft: ClassVar[bool]
    options: Options
    req_tokens: RequestTokens
    trees: Trees
    builder: TreeBuilder | None  # None for plain DFlash.
    draft_attn_layer_names: set[str]
    plan = StepPlan()
    _has_new_requests = True
    _is_serving = False  # Until the first real request, all text is synthetic.

    @property
    @abstractmethod
    def needs_acceptance_samples(self) -> bool:
        """Whether the draft must run, for the alarm to judge it."""

    @override
    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        if not self._is_serving and not is_warm_up(new_req_data.req_id):
            self._is_serving = True
            self.reset_state()
        self._has_new_requests = True
        if self.builder:
            self.builder.forget_request(req_index)

    def follow(self, plan: StepPlan) -> None:
        """vLLM calls `propose`, so the plan cannot be one of its arguments."""
        self.plan = plan

    def look_up(self, batch: InputBatch, batch_idx: list[int]) -> torch.Tensor:
        """The batch's proposals: lookup's for `batch_idx`, and none for the others."""
        if len(batch_idx) == batch.num_reqs:
            assert self.builder is not None
            return self.builder.look_up(batch.idx_mapping)
        tokens = batch.idx_mapping.new_full((batch.num_reqs, self.trees.nodes), -1)
        if batch_idx:
            assert self.builder is not None
            index = async_tensor_h2d(batch_idx, tokens.device, torch.int64)
            tokens.index_copy_(0, index, self.builder.look_up(batch.idx_mapping[index]))
        return tokens
