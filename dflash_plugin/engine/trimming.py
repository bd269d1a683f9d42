"""Cuts a scheduled step down to the nodes worth verifying, so that cut rows cost nothing.

The scheduler reserves every node, and takes back whatever is not accepted. Nodes come best first,
so any prefix of a tree may be kept.
"""

import copy
import time

import numpy as np
import torch
from vllm import SamplingParams
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.states import RequestState

from dflash_plugin.drafting.budget import Budget
from dflash_plugin.drafting.costs import Load
from dflash_plugin.engine.proposer import Proposer


class Trimmer:
    def __init__(self, proposer: Proposer, requests: RequestState) -> None:
        self._proposer, self._requests = proposer, requests
        # By state index: the most nodes; and the length and the tokens that end the text.
        self._limits = [0] * proposer.max_num_reqs
        self._ends: list[tuple[int, set[int | None]]] = [(0, set())] * proposer.max_num_reqs
        # Reading a GPU's probabilities would stall it; vLLM's adaptive verification cuts there.
        is_cpu = proposer.device.type == "cpu"
        self._limit_on_arrival = 0 if is_cpu else proposer.trees.nodes
        self._builder = proposer.builder if is_cpu else None
        self._budget = Budget() if self._builder and proposer.options.budget == "auto" else None
        self._running: tuple[Load, float] | None = None
        self._ranks = get_tp_group()
        if self._builder:
            self._probs = proposer.trees.probs.numpy()
            self._lengths = proposer.texts.lengths.numpy()
            self._tokens = proposer.texts.tokens.numpy()
            self._copy_chances = self._builder.calibration.copy_chances.numpy()

    def add_request(self, state: int, nodes: int, params: SamplingParams | None) -> None:
        self._limits[state] = nodes
        if params is not None:
            room = params.max_tokens or self._proposer.max_model_len
            stops = {params.eos_token_id, *(params.stop_token_ids or ())}
            self._ends[state] = (int(self._requests.prompt_len.np[state]) + room, stops)

    def _limit(self, state: int) -> int:
        """Asynchronous scheduling runs a step beyond a text's end, and no node pays there."""
        if state < 0:
            return self._limit_on_arrival
        if not self._budget:
            return self._limits[state]
        length, (end, stops) = self._lengths.item(state), self._ends[state]
        if length >= end or length > self._tokens.shape[1]:
            return 0
        has_stopped = self._tokens.item(state, length - 1) in stops
        return 0 if has_stopped else min(self._limits[state], end - length - 1)

    def ignore_this_step(self) -> None:
        """Its time is not what such a step costs."""
        self._running = None

    def trim(self, step: SchedulerOutput) -> SchedulerOutput:
        drafts, known = step.scheduled_spec_decode_tokens, self._requests.req_id_to_index
        proposer, counts = self._proposer, step.num_scheduled_tokens
        decoding = [r for r, n in counts.items() if r in drafts or (n == 1 and r in known)]
        proposer.runs_draft = True
        if not (decoding or step.scheduled_new_reqs):
            self._running = None
            return step
        states = [known.get(request, -1) for request in decoding]
        limits = list(map(self._limit, states))
        widths = [min(len(drafts.get(r, ())), n) for r, n in zip(decoding, limits, strict=True)]
        wants_draft = True
        if self._budget:
            widths, wants_draft = self._agree(*self._choose(self._budget, step, states, widths))
        elif self._builder and decoding:
            widths = np.count_nonzero(self._offered(states, widths), 1).tolist()

        step = copy.copy(step)  # The scheduler keeps its own.
        step.num_scheduled_tokens, step.scheduled_spec_decode_tokens = dict(counts), {}
        for request, width in zip(decoding, widths, strict=True):
            step.num_scheduled_tokens[request] -= len(drafts.get(request, ())) - width
            if width:
                step.scheduled_spec_decode_tokens[request] = drafts[request][:width]
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())

        if len(decoding) == len(counts) and not any(limits) and -1 not in states:
            step.skip_drafts = True  # Everyone has opted out, or is done.
        elif proposer.options.lookup and proposer.dp_size == 1:
            proposer.runs_draft = wants_draft
        else:  # Data-parallel ranks skip only if all of them want to.
            step.skip_drafts |= not wants_draft
        return step

    def _offered(self, states: list[int], widths: list[int]) -> np.ndarray:
        probs = self._probs.take(states, 0)
        if min(widths) < probs.shape[1]:
            probs *= np.arange(probs.shape[1]) < np.array(widths)[:, None]
        return probs

    def _choose(
        self, budget: Budget, step: SchedulerOutput, states: list[int], widths: list[int]
    ) -> tuple[list[int], bool]:
        proposer, now = self._proposer, time.perf_counter()
        if self._running:
            load, started = self._running
            budget.costs.observe(load, now - started - proposer.draft_seconds)
        contexts = [self._lengths.item(state) / 1000 for state in states]
        reserved = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        rows = step.total_num_scheduled_tokens - reserved
        if proposer.has_proposed and states:
            probs = self._offered(states, widths)

            def looked_up() -> np.ndarray:
                has_lookup = proposer.dp_size == 1  # Or skipping the draft skips lookup too.
                return self._copy_chances[states].cumprod(1) * (probs > 0) * has_lookup

            offer = (probs, np.array(contexts), rows, proposer.draft_seconds, looked_up)
            widths = budget.widths(*offer).tolist()
        else:
            widths = [0] * len(states)
        attended = sum(size * (1 + n) for size, n in zip(contexts, widths, strict=True))
        load = Load(len(states), sum(contexts), attended, rows + sum(widths))
        self._running = (load, now) if rows == len(states) else None
        wants_draft = budget.wants_draft(len(step.num_scheduled_tokens))
        return widths, wants_draft or not proposer.alarm.has_judged

    def _agree(self, widths: list[int], runs_draft: bool) -> tuple[list[int], bool]:
        """Ranks time steps differently, so the first one's choice holds."""
        if self._ranks.world_size == 1:
            return widths, runs_draft
        own = torch.tensor([*widths, int(runs_draft)])
        *widths, choice = self._ranks.broadcast(own, src=0).tolist()
        return widths, bool(choice)
