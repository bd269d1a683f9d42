"""Cuts a scheduled step down to the nodes worth verifying, so that cut rows cost nothing.

The scheduler reserves every node, and takes back whatever is not accepted. Nodes come best first,
so any prefix of a tree may be kept.
"""

import copy
import time
from typing import NamedTuple

import numpy as np
import torch
from vllm import SamplingParams
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.states import RequestState

from dflash_plugin.drafting.budget import Budget
from dflash_plugin.drafting.costs import Load
from dflash_plugin.engine import upstream
from dflash_plugin.engine.config import is_gpu_path
from dflash_plugin.engine.draft.proposer import Proposer, StepPlan
from dflash_plugin.engine.slots import count_recorded_rows


class _Allowance(NamedTuple):
    """How far one request may speculate."""

    nodes: int = 0
    max_length: int = 0
    stop_ids: frozenset[int | None] = frozenset()


class Trimmer:
    def __init__(self, proposer: Proposer, req_states: RequestState) -> None:
        self._proposer = proposer
        self._req_states = req_states
        self._allowances = [_Allowance()] * proposer.max_num_reqs
        self._running: tuple[Load, float] | None = None  # The step being timed, and its start.
        self._ranks = get_tp_group()
        self._max_nodes = proposer.trees.nodes
        if proposer.chooser.builder is None:
            self._max_nodes = min(proposer.options.depth, proposer.trees.nodes)
        self._max_rows = None
        if proposer.options.one_state:
            self._max_rows = count_recorded_rows(proposer.vllm_config)
        # A new request has no proposal yet. On a GPU its rows keep the batch on its graph.
        self._limit_on_arrival = proposer.trees.nodes if is_gpu_path() else 0

        # Reading a GPU's probabilities would stall it; vLLM's adaptive verification cuts there.
        builder = None if is_gpu_path() else proposer.chooser.builder
        self._reads_probs = builder is not None
        self._budget = Budget() if builder and proposer.options.budget == "auto" else None
        if builder:
            self._probs = proposer.trees.probs.numpy()
            self._lengths = proposer.texts.lengths.numpy()
            self._tokens = proposer.texts.tokens.numpy()
            self._copy_chances = builder.ledger.copy_chances.numpy()

    def add_request(self, req_idx: int, params: SamplingParams | None) -> None:
        """With None, the request does not speculate."""
        if params is None:
            self._allowances[req_idx] = _Allowance()
            return
        room = params.max_tokens or self._proposer.max_model_len
        self._allowances[req_idx] = _Allowance(
            nodes=self._max_nodes,
            max_length=int(self._req_states.prompt_len.np[req_idx]) + room,
            stop_ids=frozenset({params.eos_token_id, *(params.stop_token_ids or ())}),
        )

    def ignore_this_step(self) -> None:
        """Its time is not what such a step costs."""
        self._running = None

    def trim(self, step: SchedulerOutput) -> tuple[SchedulerOutput, StepPlan]:
        drafts, counts = step.scheduled_spec_decode_tokens, step.num_scheduled_tokens
        known = self._req_states.req_id_to_index
        decoding = [r for r, n in counts.items() if r in drafts or (n == 1 and r in known)]
        if not (decoding or step.scheduled_new_reqs) or any(map(upstream.is_warm_up, counts)):
            self._running = None
            return step, StepPlan()

        idx_mapping = [known.get(req_id, -1) for req_id in decoding]
        limits = list(map(self._limit, idx_mapping))
        widths = [min(len(drafts.get(r, ())), n) for r, n in zip(decoding, limits, strict=True)]
        if self._max_rows is not None:
            widths = _share(widths, self._max_rows - len(counts))
        wants_draft = True
        if self._budget:
            widths, wants_draft = self._choose(self._budget, step, idx_mapping, widths)
            widths, wants_draft = self._agree(widths, wants_draft)
        elif self._reads_probs and decoding:
            widths = np.count_nonzero(self._offered(idx_mapping, widths), 1).tolist()
        step = _cut(step, dict(zip(decoding, widths, strict=True)))

        if len(decoding) == len(counts) and not any(limits) and -1 not in idx_mapping:
            step.skip_drafts = True  # Everyone has opted out, or is done.
        elif self._can_look_up_alone:
            return step, StepPlan(runs_draft=wants_draft)
        elif not wants_draft:  # Data-parallel ranks skip only if all of them want to.
            step.skip_drafts = True
        return step, StepPlan()

    @property
    def _can_look_up_alone(self) -> bool:
        return self._proposer.options.lookup and self._proposer.dp_size == 1

    def _limit(self, req_idx: int) -> int:
        """Asynchronous scheduling runs a step beyond a text's end, and no node pays there."""
        if req_idx < 0:
            return self._limit_on_arrival
        allowance = self._allowances[req_idx]
        if not self._budget:
            return allowance.nodes
        length = self._lengths.item(req_idx)
        if length >= allowance.max_length or length > self._tokens.shape[1]:
            return 0
        if self._tokens.item(req_idx, length - 1) in allowance.stop_ids:
            return 0
        return min(allowance.nodes, allowance.max_length - length - 1)

    def _offered(self, idx_mapping: list[int], widths: list[int]) -> np.ndarray:
        probs = self._probs.take(idx_mapping, 0)
        if min(widths) < probs.shape[1]:
            probs[np.arange(probs.shape[1]) >= np.array(widths)[:, None]] = 0
        return probs

    def _choose(
        self, budget: Budget, step: SchedulerOutput, idx_mapping: list[int], widths: list[int]
    ) -> tuple[list[int], bool]:
        last, now = self._proposer.outcome, time.perf_counter()
        if self._running:
            load, started = self._running
            budget.costs.observe(load, now - started - last.draft_seconds)
        contexts = [self._lengths.item(req_idx) / 1000 for req_idx in idx_mapping]
        reserved = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        rows = step.total_num_scheduled_tokens - reserved
        if last.has_proposed and idx_mapping:
            probs = self._offered(idx_mapping, widths)

            def looked_up() -> np.ndarray:
                if not self._can_look_up_alone:
                    return np.zeros_like(probs)
                return np.where(probs > 0, self._copy_chances[idx_mapping].cumprod(1), 0)

            chosen = budget.widths(probs, np.array(contexts), rows, last.draft_seconds, looked_up)
            widths = chosen.tolist()
        else:
            widths = [0] * len(idx_mapping)
        attended = sum(size * (1 + n) for size, n in zip(contexts, widths, strict=True))
        load = Load(len(idx_mapping), sum(contexts), attended, rows + sum(widths))
        self._running = (load, now) if rows == len(idx_mapping) else None
        wants_draft = budget.wants_draft(len(step.num_scheduled_tokens))
        return widths, wants_draft or not self._proposer.alarm.has_judged

    def _agree(self, widths: list[int], runs_draft: bool) -> tuple[list[int], bool]:
        """Ranks time steps differently, so the first one's choice holds."""
        if self._ranks.world_size == 1:
            return widths, runs_draft
        own = torch.tensor([*widths, int(runs_draft)])
        *widths, choice = self._ranks.broadcast(own, src=0).tolist()
        return widths, bool(choice)


def _share(widths: list[int], total: int) -> list[int]:
    """Equal shares, if `total` is too few for all."""
    if sum(widths) <= total:
        return widths
    share = total // np.count_nonzero(widths)
    return [min(width, int(share)) for width in widths]


def _cut(step: SchedulerOutput, widths: dict[str, int]) -> SchedulerOutput:
    """A copy, since the scheduler keeps its own, with each request's first `width` drafts."""
    drafts = step.scheduled_spec_decode_tokens
    step = copy.copy(step)
    step.num_scheduled_tokens = dict(step.num_scheduled_tokens)
    step.scheduled_spec_decode_tokens = {}
    for req_id, width in widths.items():
        step.num_scheduled_tokens[req_id] -= len(drafts.get(req_id, ())) - width
        if width:
            step.scheduled_spec_decode_tokens[req_id] = drafts[req_id][:width]
    step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
    return step
