"""Penalties, bad words and the thinking budget, with each row's own path as its history.

vLLM's take all the rows before a row to be its history. These keep its state, and read it.
"""

import copy

import torch
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState

from dflash_kernels.logits.end_thinking import Thinking, end_thinking
from dflash_kernels.logits.forbid_words import BadWords, forbid_words
from dflash_kernels.logits.penalise_paths import Penalties, penalise_paths
from dflash_kernels.logits.row_tokens import RowTokens
from dflash_kernels.logits.trace_paths import trace_paths
from dflash_plugin.engine.compat.patch import set_fields


class _OnPaths:
    def __init__(
        self,
        state: PenaltiesState | BadWordsState | ThinkingBudgetState,
        tokens: torch.Tensor,
        parents: torch.Tensor,
    ) -> None:
        self._state = state
        self._tokens = tokens  # vLLM's `input_ids` lose nodes that it mistakes for the prompt's.
        self._parents = parents

    def _trace(self, ctx: LogitsContext) -> RowTokens:
        rows = len(ctx.expanded_idx_mapping)
        row_tokens = RowTokens(
            expanded_idx_mapping=ctx.expanded_idx_mapping,
            all_token_ids=self._state.req_states.all_token_ids.gpu,
            total_len=self._state.req_states.total_len.gpu,
            paths=self._parents.new_empty(rows, self._parents.shape[1]),
            depths=self._parents.new_empty(rows),
        )
        trace_paths(
            paths=row_tokens.paths,
            depths=row_tokens.depths,
            expanded_idx_mapping=ctx.expanded_idx_mapping,
            expanded_local_pos=ctx.expanded_local_pos,
            tokens=self._tokens,
            parents=self._parents,
        )
        return row_tokens


class _PathPenalties(_OnPaths):
    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        state = self._state
        if state.use_penalty[ctx.idx_mapping_np].any():
            penalties = Penalties(
                repetition=state.repetition_penalty.gpu,
                frequency=state.frequency_penalty.gpu,
                presence=state.presence_penalty.gpu,
                prompt_bits=state.prompt_bin_mask,
                counts=state.output_bin_counts,
            )
            penalise_paths(logits=logits, row_tokens=self._trace(ctx), penalties=penalties)
        return logits


class _PathBadWords(_OnPaths):
    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        state = self._state
        if state.num_bad_words.np[ctx.idx_mapping_np].any():
            words = BadWords(
                tokens=state.bad_word_token_ids.gpu,
                offsets=state.bad_word_offsets.gpu,
                num_words=state.num_bad_words.gpu,
                prompt_len=state.req_states.prompt_len.gpu,
            )
            forbid_words(logits=logits, row_tokens=self._trace(ctx), words=words)
        return logits


class _PathThinking(_OnPaths):
    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> None:
        state = self._state
        if not state.enabled or not state.use_thinking_budget[ctx.idx_mapping_np].any():
            return
        state.apply(logits[:0], ctx)  # With no rows, it only finds the committed text's markers.
        thinking = Thinking(
            budgets=state.thinking_token_budget.gpu,
            opened_at=state.cached_last_start,
            closed_at=state.cached_last_end,
            opening=state.reasoning_start_token_ids,
            closing=state.natural_reasoning_end_token_ids,
            ending=state.reasoning_end_token_ids,
        )
        end_thinking(logits=logits, row_tokens=self._trace(ctx), thinking=thinking)


_ON_PATHS = {PenaltiesState: _PathPenalties, BadWordsState: _PathBadWords}


def on_paths(sampler: Sampler, parents: torch.Tensor) -> Sampler:
    """A second sampler over the same state, for `apply_sampling_params` on trees."""
    nodes = (sampler.req_states.draft_tokens, parents)
    twin = copy.copy(sampler)
    set_fields(
        twin,
        logits_processors=[
            _ON_PATHS[type(each)](each, *nodes) if type(each) in _ON_PATHS else each
            for each in sampler.logits_processors
        ],
        thinking_budget_state=_PathThinking(sampler.thinking_budget_state, *nodes),
    )
    return twin


def needs_a_chain(sampler: Sampler, req_idx: int) -> bool:
    """A custom processor takes the rows before a row to be its history."""
    known = (LogitBiasState, *_ON_PATHS)
    has_custom = any(type(each) not in known for each in sampler.logits_processors)
    return has_custom and bool(sampler.may_mask_logits[req_idx])
