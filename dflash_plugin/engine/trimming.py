"""Cuts a scheduled step down to the nodes worth verifying, so that cut rows cost nothing.

The scheduler reserves every node, and takes back whatever is not accepted. Nodes come best first,
so any prefix of a tree may be kept.
"""

import copy
import time

import numpy as np
import torch
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.states import RequestState

from dflash_plugin.drafting.budget import Budget
from dflash_plugin.drafting.costs import Load
from dflash_plugin.engine.proposer import Proposer


class Trimmer:
    def __init__(self, proposer: Proposer, requests: RequestState) -> None:
        self._proposer, self._requests = proposer, requests
        self.limits = np.zeros(proposer.max_num_reqs + 1, dtype=np.int64)  # By state index.
        self.limits[-1] = 0 if proposer.device.type == "cpu" else proposer.trees.nodes
        # Reading a GPU's probabilities would stall it; vLLM's adaptive verification cuts there.
        self._builder = proposer.builder if proposer.device.type == "cpu" else None
        self._budget = Budget() if self._builder and proposer.options.budget == "auto" else None
        self._running: tuple[Load, float] | None = None

    def ignore_this_step(self) -> None:
        """Its time is not what such a step costs."""
        self._running = None

    def trim(self, step: SchedulerOutput) -> SchedulerOutput:
        drafts, known = step.scheduled_spec_decode_tokens, self._requests.req_id_to_index
        proposer = self._proposer
        decoding = [
            r
            for r, n in step.num_scheduled_tokens.items()
            if r in drafts or (n == 1 and r in known)
        ]
        proposer.runs_draft = True
        if not decoding:
            self._running = None
            return step
        states = np.array([known.get(request, -1) for request in decoding])
        limits = self.limits[states]
        widths, wants_draft = np.minimum([len(drafts.get(r, ())) for r in decoding], limits), True
        if self._builder:
            probs = proposer.trees.probs.numpy()[states]
            probs *= np.arange(probs.shape[1]) < widths[:, None]
            widths = np.count_nonzero(probs, 1)
            if self._budget:
                widths, wants_draft = self._agree(*self._choose(self._budget, step, states, probs))

        step = copy.copy(step)  # The scheduler keeps its own.
        step.num_scheduled_tokens = dict(step.num_scheduled_tokens)
        step.scheduled_spec_decode_tokens = {}
        for request, width in zip(decoding, widths.tolist(), strict=True):
            step.num_scheduled_tokens[request] -= len(drafts.get(request, ())) - width
            if width:
                step.scheduled_spec_decode_tokens[request] = drafts[request][:width]
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())

        if (
            len(decoding) == len(step.num_scheduled_tokens)
            and not limits.any()
            and -1 not in states
        ):
            step.skip_drafts = True  # Everyone has opted out.
        elif proposer.options.lookup and proposer.dp_size == 1:
            proposer.runs_draft = wants_draft
        else:  # Data-parallel ranks skip only if all of them want to.
            step.skip_drafts |= not wants_draft
        return step

    def _choose(
        self, budget: Budget, step: SchedulerOutput, states: np.ndarray, probs: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        assert self._builder is not None
        now, draft_seconds = time.perf_counter(), self._proposer.draft_seconds
        if self._running:
            load, started = self._running
            budget.costs.observe(load, now - started - draft_seconds)
        contexts = self._proposer.texts.lengths.numpy()[states] / 1000
        nodes = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        context = float(contexts.sum())
        load = Load(
            len(step.num_scheduled_tokens),
            step.total_num_scheduled_tokens - nodes,
            context,
            context,
        )
        copied = self._builder.calibration.copy_chances.numpy()[states].cumprod(1) * (probs > 0)
        if self._proposer.dp_size > 1:
            copied[:] = 0  # Skipping the draft skips lookup too.
        widths = budget.widths(probs, contexts, load, draft_seconds, copied)
        chosen = load._replace(
            rows=load.rows + int(widths.sum()), attended=context + widths @ contexts
        )
        self._running = (chosen, now) if load.rows == len(states) else None
        return widths, budget.wants_draft or not self._proposer.alarm.has_judged

    @staticmethod
    def _agree(widths: np.ndarray, runs_draft: bool) -> tuple[np.ndarray, bool]:
        """Ranks time steps differently, so the first one's choice holds."""
        if get_tp_group().world_size == 1:
            return widths, runs_draft
        choice = torch.from_numpy(np.append(widths, runs_draft))
        choice = get_tp_group().broadcast(choice, src=0).numpy()
        return choice[:-1], bool(choice[-1])
