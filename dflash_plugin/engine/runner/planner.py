"""Cuts a scheduled step down to the nodes worth verifying, so that cut rows cost nothing.

The scheduler reserves every node, and takes back whatever is not accepted. Nodes come best first,
so any prefix of a tree may be kept. At a load where the budget has chosen plain decoding, it
reserves none, and the step is only timed.
"""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.states import RequestState

from dflash_plugin.budget.choices import DecodeBatchInfo
from dflash_plugin.budget.policy import Budget, FixedBudget
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.compat.runner import is_warm_up
from dflash_plugin.engine.config.batch_schedule import GPU_FREE_ROWS
from dflash_plugin.engine.config.cudagraph_sizes import (
    count_padding,
    draft_lens_of,
    max_num_reqs_for,
)
from dflash_plugin.engine.config.resolved import is_gpu_path, options_of
from dflash_plugin.engine.config.token_limits import count_recorded_rows
from dflash_plugin.engine.propose.speculator import StepPlan, TreeSpeculator
from dflash_plugin.engine.runner.opt_out import opts_out
from dflash_plugin.engine.runner.rank_sync import Decision, RankSync
from dflash_plugin.engine.runner.timing import DeviceTimer, HostTimer, StepTimer
from dflash_plugin.engine.scheduler.stats import WorkerStepStats


class _Ending(NamedTuple):
    max_length: int
    stop_ids: frozenset[int | None]


class _PlainStep(NamedTuple):
    counts: dict[str, int]
    plan: StepPlan
    report: WorkerStepStats


def _make_rank_sync(config: VllmConfig, speculator: TreeSpeculator | None) -> RankSync | None:
    """None where every step verifies all that the scheduler offers."""
    if speculator is None or config.parallel_config.pipeline_parallel_size > 1:
        return None
    options, trees = speculator.options, speculator.trees
    if speculator.builder is None or (is_gpu_path() and not options.cuts_proposals):
        return None
    buffers = (trees.probs, speculator.builder.calibration.ngram_only_probs)
    timer: StepTimer = (
        DeviceTimer(*buffers) if is_gpu_path() else HostTimer(*buffers, speculator.req_tokens)
    )
    source = speculator.source
    sizes = (len(trees.probs), trees.nodes, source is not None, options.lookup)
    if options.budget == "fixed":
        return RankSync(config, FixedBudget(*sizes), timer)
    budget = Budget(*sizes, skips_requests=source is not None and source.skips_requests)
    return RankSync(config, budget, timer)


class Planner:
    def __init__(
        self,
        config: VllmConfig,
        speculator: TreeSpeculator | None,
        req_states: RequestState,
        can_pad: bool,
    ) -> None:
        """`can_pad` says whether the sampler rejects a row that holds no proposal.

        A pipeline's earlier ranks have no speculator.
        """
        self._config = config
        self._speculator = speculator
        self._req_states = req_states
        self._can_pad = can_pad
        self._rank_sync = _make_rank_sync(config, speculator)
        spec = config.speculative_config
        options = speculator.options if speculator else options_of(spec)
        self._has_draft = bool(speculator.source) if speculator else bool(spec.model)
        self._has_lookup = options.lookup
        self._is_auto = options.budget == "auto"
        self._max_nodes = spec.num_speculative_tokens
        if not options.builds_trees:
            self._max_nodes = min(options.depth, self._max_nodes)
        self._graph_draft_lens = draft_lens_of(options, self._max_nodes) if is_gpu_path() else ()
        self._max_rows = count_recorded_rows(config) if options.one_state else None
        self._endings: dict[int, _Ending] = {}  # By req_idx.
        self._opted_out: frozenset[str] = frozenset()
        self._last_plain: _PlainStep | None = None  # The last step, if it was plain.

    def add_request(self, req_idx: int, params: SamplingParams | None) -> None:
        if params is not None:
            room = params.max_tokens or self._config.model_config.max_model_len
            self._endings[req_idx] = _Ending(
                max_length=int(self._req_states.prompt_len.np[req_idx]) + room,
                stop_ids=frozenset({params.eos_token_id, *(params.stop_token_ids or ())}),
            )
        if self._rank_sync:
            self._rank_sync.budget.add_request(req_idx)

    def note_unusual_step(self) -> None:
        """Its time is not what such a step costs."""
        if self._rank_sync:
            self._rank_sync.timer.note_unusual_step()

    def end_step(self) -> None:
        if self._rank_sync:
            self._rank_sync.end_step()

    def plan_dummy(self, step: SchedulerOutput) -> tuple[SchedulerOutput, StepPlan]:
        """An idle rank takes the busy ones' draft length, or they would all leave their graphs."""
        decision = self._rank_sync.follow_busy_ranks() if self._rank_sync else None
        if decision is None:
            return step, StepPlan()
        if self._graph_draft_lens:
            counts = dict.fromkeys(step.num_scheduled_tokens, decision.draft_len + 1)
            step = _rescheduled(step, counts, step.scheduled_spec_decode_tokens)
        return step, StepPlan(runs_draft=decision.runs_draft)

    def plan(
        self, step: SchedulerOutput, report: WorkerStepStats
    ) -> tuple[SchedulerOutput, StepPlan]:
        if repeated := self._repeat_plain_step(step, report):
            return step, repeated
        self._last_plain = None
        self._note_opt_outs(step)
        drafts, counts = step.scheduled_spec_decode_tokens, step.num_scheduled_tokens
        if not counts:
            if self._rank_sync and self._is_auto:  # The engine may now be idle for long.
                self._rank_sync.timer.end_step()
            return step, StepPlan()
        if any(map(is_warm_up, counts)):
            return step, self.plan_dummy(step)[1]

        known = self._req_states.req_id_to_index
        arriving = {request.req_id for request in step.scheduled_new_reqs}
        decoding = [r for r, n in counts.items() if (r in drafts or n == 1) and r not in arriving]
        req_idx = [known[req_id] for req_id in decoding]
        report.decoding, report.opted_out = decoding, self._opted_out.intersection(counts)
        is_stopped = self._is_auto and not step.num_spec_tokens_to_schedule
        if is_stopped and not drafts and (plan := self._plan_plain_step(step, req_idx, report)):
            return step, plan

        batch = self._describe(step, decoding, req_idx)
        decision = self._decide(batch, report)
        draft_lens = dict(zip(decoding, decision.draft_lens, strict=True))
        for request in (each for each in step.scheduled_new_reqs if each.req_id in drafts):
            # It has no proposal yet. On a GPU its rows keep the batch on its graph, unless it has
            # no context: vLLM then reads every row as prompt, into any recurrent state.
            is_padded = self._graph_draft_lens and request.num_computed_tokens
            draft_lens[request.req_id] = decision.draft_len if is_padded else 0
        opted_out = report.opted_out
        if opted_out and not self._pads_opted_out(batch, decision.draft_len * len(opted_out)):
            draft_lens |= dict.fromkeys(opted_out & draft_lens.keys(), 0)

        report.is_plain = is_stopped and not drafts
        step = _cut(step, draft_lens)
        if is_stopped and self._rank_sync and self._rank_sync.has_dp_ranks:
            # Another rank's scheduler may still reserve, and its draft needs this one's experts.
            set_fields(step, num_spec_tokens_to_schedule=self._config.num_speculative_tokens)
        is_needed = len(decoding) < len(counts) or any(batch.speculates.tolist())
        is_needed &= not is_stopped
        runs_draft = decision.runs_draft
        if not is_needed or not (runs_draft or self._has_lookup):
            set_fields(step, skip_drafts=True)  # Data-parallel ranks skip only if all want to.
        skipped = frozenset(decoding[place] for place in decision.skipped)
        if self._has_draft and is_needed:
            report.skipped_draft = not runs_draft or counts.keys() <= skipped | opted_out
            report.ran_draft = not report.skipped_draft
        report.skipped_draft |= self._has_draft and is_stopped
        if not (self._rank_sync and self._is_auto):
            return step, StepPlan(runs_draft, skipped, opted_out)
        return step, StepPlan(runs_draft, skipped, opted_out, self._rank_sync.timer.timing)

    def _plan_plain_step(
        self, step: SchedulerOutput, req_idx: list[int], report: WorkerStepStats
    ) -> StepPlan | None:
        """None where data-parallel ranks must agree on the step first."""
        if not (self._rank_sync and self._speculator) or self._rank_sync.has_dp_ranks:
            return None
        batch = self._describe_plain_step(step, req_idx)
        self._rank_sync.time_plain_step(batch, self._speculator.needs_acceptance_samples, report)
        report.is_plain, report.skipped_draft = True, self._has_draft
        plan = StepPlan(False, opted_out=self._opted_out, timing=self._rank_sync.timer.timing)
        self._last_plain = _PlainStep(step.num_scheduled_tokens, plan, report)
        return plan

    def _repeat_plain_step(self, step: SchedulerOutput, report: WorkerStepStats) -> StepPlan | None:
        last = self._last_plain
        if not (last and self._rank_sync and step.num_scheduled_tokens == last.counts):
            return None
        has_changed = step.scheduled_new_reqs or step.finished_req_ids
        if has_changed or step.num_spec_tokens_to_schedule or not self._rank_sync.may_repeat:
            return None
        vars(report).update(vars(last.report), is_repeat=True, seconds=0.0, prompt_seconds=0.0)
        self._rank_sync.repeat_plain_step(report)
        return last.plan

    def _note_opt_outs(self, step: SchedulerOutput) -> None:
        if self._opted_out:
            self._opted_out -= step.finished_req_ids
        for request in step.scheduled_new_reqs:
            if request.sampling_params is None or opts_out(request.sampling_params):
                self._opted_out |= {request.req_id}

    def _describe(
        self, step: SchedulerOutput, decoding: list[str], req_idx: list[int]
    ) -> DecodeBatchInfo:
        drafts = step.scheduled_spec_decode_tokens
        rooms = list(map(self._count_room, decoding, req_idx))
        offered = [len(drafts.get(req_id, ())) for req_id in decoding]
        limits = list(map(min, rooms, offered))
        num_reqs = len(step.num_scheduled_tokens)
        if self._max_rows is not None:
            limits = _share(limits, self._max_rows - num_reqs)
        num_reserved = 0 if step.skip_drafts else step.num_spec_tokens_to_schedule
        return replace(
            self._describe_plain_step(step, req_idx),
            limits=np.array(limits, dtype=np.int64),
            speculates=np.array([num_reserved > 0 and room > 0 for room in rooms], dtype=bool),
            graph_draft_lens=self._graph_lens(num_reqs, max(map(len, drafts.values()), default=0)),
            num_reserved=min(num_reserved, self._max_nodes),
            next_graph_draft_lens=self._graph_lens(num_reqs, num_reserved),
        )

    def _describe_plain_step(self, step: SchedulerOutput, req_idx: list[int]) -> DecodeBatchInfo:
        num_drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        num_prefill_tokens = step.total_num_scheduled_tokens - num_drafts - len(req_idx)
        is_padded = bool(self._graph_draft_lens) and not num_prefill_tokens
        indices = np.array(req_idx, dtype=np.intp)
        return DecodeBatchInfo(
            req_idx=indices,
            contexts=self._req_states.num_computed_tokens_np[indices] / 1000,
            limits=np.zeros(len(req_idx), dtype=np.int64),
            speculates=np.zeros(len(req_idx), dtype=bool),
            num_prefill_tokens=num_prefill_tokens,
            padding=count_padding(self._config, len(req_idx)) if is_padded else 0,
            num_prompts=len(step.num_scheduled_tokens) - len(req_idx),
        )

    def _count_room(self, req_id: str, req_idx: int) -> int:
        """Asynchronous scheduling runs a step beyond a text's end, and no node pays there."""
        if req_id in self._opted_out:
            return 0
        end = self._rank_sync.timer.text_end(req_idx) if self._rank_sync and self._is_auto else None
        if end is None:
            return self._max_nodes
        length, last_token = end
        ending = self._endings[req_idx]
        if last_token in ending.stop_ids:
            return 0
        return max(min(self._max_nodes, ending.max_length - length - 1), 0)

    def _graph_lens(self, num_reqs: int, offered: int) -> tuple[int, ...] | None:
        if not self._graph_draft_lens:
            return None
        longest = min(offered, self._max_nodes)
        if self._max_rows is not None:
            longest = min(longest, self._max_rows // num_reqs - 1)
        captured = [each for each in self._graph_draft_lens if each <= longest]
        if self._is_auto:
            return tuple(
                each for each in captured if each <= 1 or num_reqs <= max_num_reqs_for(each)
            )
        return tuple(sorted({*captured, longest}))

    def _decide(self, batch: DecodeBatchInfo, report: WorkerStepStats) -> Decision:
        if self._rank_sync and self._speculator:
            return self._rank_sync.decide(batch, self._speculator.needs_acceptance_samples, report)
        if batch.graph_draft_lens is None:
            return Decision(batch.limits.tolist(), 0, self._has_draft, [])
        draft_len = batch.graph_draft_lens[-1]
        return Decision([draft_len] * len(batch.req_idx), draft_len, self._has_draft, [])

    def _pads_opted_out(self, batch: DecodeBatchInfo, rows: int) -> bool:
        """Their rows are wasted, but keep the batch on its graph. `auto` has counted their cost."""
        has_graphs = self._config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        if not (has_graphs and self._can_pad) or batch.num_prefill_tokens:
            return False
        return self._is_auto or rows <= GPU_FREE_ROWS


def _share(draft_lens: list[int], total: int) -> list[int]:
    """Equal shares, if `total` is too few for all."""
    if sum(draft_lens) <= total:
        return draft_lens
    share = total // np.count_nonzero(draft_lens)
    return [min(draft_len, int(share)) for draft_len in draft_lens]


def _cut(step: SchedulerOutput, draft_lens: dict[str, int]) -> SchedulerOutput:
    """With each request's first `draft_len` drafts."""
    counts = dict(step.num_scheduled_tokens)
    drafts = {}
    for req_id, offered in step.scheduled_spec_decode_tokens.items():
        kept = offered[: draft_lens[req_id]]
        counts[req_id] -= len(offered) - len(kept)
        if kept:
            drafts[req_id] = kept
    return _rescheduled(step, counts, drafts)


def _rescheduled(
    step: SchedulerOutput, counts: dict[str, int], drafts: dict[str, list[int]]
) -> SchedulerOutput:
    """A copy, since the scheduler keeps its own."""
    step = copy.copy(step)
    set_fields(
        step,
        num_scheduled_tokens=counts,
        total_num_scheduled_tokens=sum(counts.values()),
        scheduled_spec_decode_tokens=drafts,
    )
    return step
