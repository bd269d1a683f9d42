"""Feeds the budget. Ranks time their steps differently, so one decides and tells the others."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_tp_group
from vllm.v1.worker.dp_utils import should_skip_dp_coordination

from dflash_plugin.budget.choices import DecodeBatchInfo
from dflash_plugin.budget.estimate import PlainTime
from dflash_plugin.budget.plain_decoding import load_of
from dflash_plugin.budget.policy import Budget, BudgetPlan, FixedBudget
from dflash_plugin.engine.config import cudagraph_sizes
from dflash_plugin.engine.runner.timing import StepTimer
from dflash_plugin.engine.scheduler.stats import WorkerStepStats
from dflash_plugin.options.schema import MAX_NODES


class DPProposal(NamedTuple):
    """One data-parallel rank's step. An idle rank's is all zeros."""

    is_busy: int = 0
    speculating: int = 0  # Requests.
    decoding: int = 0
    num_prefill_tokens: int = 0
    draft_len: int = 0
    runs_draft: int = 0
    wants_proposals: int = 0  # In the steps to come.
    longest_offered: int = 0  # By its scheduler, which may have stopped reserving before another.


def agree_across_data_ranks(own: DPProposal) -> DPProposal:
    """Ranks that share experts wait for the busiest, and replay a graph only at one draft length.

    So the rank with the most requests to speculate for decides. Call wherever vLLM's ranks meet:
    once in each step that has rows, dummy steps included.
    """
    group = get_dp_group()
    if should_skip_dp_coordination():
        return own
    table = torch.zeros(group.world_size, len(own), dtype=torch.int32, device="cpu")
    table.numpy()[group.rank_in_group] = own
    proposed = [DPProposal(*row) for row in group.cpu_all_reduce_(table).tolist()]
    leader = max(proposed, key=lambda rank: (rank.is_busy, rank.speculating, rank.decoding))
    return DPProposal(
        is_busy=leader.is_busy,
        speculating=leader.speculating,
        decoding=max(rank.decoding for rank in proposed),
        num_prefill_tokens=max(rank.num_prefill_tokens for rank in proposed),
        draft_len=min([leader.draft_len, *(r.longest_offered for r in proposed if r.decoding)]),
        runs_draft=leader.runs_draft,
        wants_proposals=leader.wants_proposals,
    )


class Decision(NamedTuple):
    """The same on all tensor-parallel ranks."""

    draft_lens: list[int]  # For the batch's requests.
    draft_len: int  # For any other request that is to keep the batch on its graph.
    runs_draft: bool
    skipped: list[int]  # Places in the batch.


class RankSync:
    """Only the first tensor-parallel rank consults its budget and timer."""

    def __init__(self, config: VllmConfig, budget: FixedBudget, timer: StepTimer) -> None:
        self._config = config
        self.budget = budget
        self.timer = timer
        self._plan: BudgetPlan | None = None  # Of this step, if its proposals must be fetched.
        self._latest: BudgetPlan | None = None
        self._num_repeats = self._most_repeats = 0  # Of that plan.
        self._plain: PlainTime | None = None
        self.has_dp_ranks = config.parallel_config.data_parallel_size > 1
        self._all_loads = frozenset(range(load_of(config.scheduler_config.max_num_seqs) + 1))

    def decide(self, batch: DecodeBatchInfo, must_draft: bool, report: WorkerStepStats) -> Decision:
        ranks = get_tp_group()
        own = self._decide(batch, must_draft, report) if ranks.rank_in_group == 0 else None
        return ranks.broadcast_object(own)

    def time_plain_step(
        self, batch: DecodeBatchInfo, must_draft: bool, report: WorkerStepStats
    ) -> None:
        """Every rank knows from the scheduler that the step is plain, so none is told."""
        if get_tp_group().rank_in_group == 0:
            self._decide(batch, must_draft, report)
            stays_plain = batch.load not in (report.speculating_loads or ())
            if isinstance(self.budget, Budget) and self._latest and stays_plain:
                self._most_repeats = self.budget.count_repeats(self._latest)

    @property
    def may_repeat(self) -> bool:
        """Whether a step like the last, which was plain, needs no plan of its own."""
        return self._num_repeats < self._most_repeats and self.timer.is_running

    def repeat_plain_step(self, report: WorkerStepStats) -> None:
        self._num_repeats += 1
        self.timer.repeat_step()
        self._observe(report)

    def _observe(self, report: WorkerStepStats) -> None:
        assert isinstance(self.budget, Budget)
        for earlier, timing in self.timer.timings():
            if plain := self.budget.observe(earlier, timing):
                report.seconds += float(timing.seconds) * timing.num_steps
                report.prompt_seconds += plain.prompt_seconds
                self._plain = plain
        report.plain = self._plain

    def follow_busy_ranks(self) -> Decision | None:
        """For a step with no real request. None if no rank has one."""
        self.timer.ignore_step()
        if not self.has_dp_ranks:
            return None
        ranks, decision = get_tp_group(), None
        if ranks.rank_in_group == 0 and (agreed := agree_across_data_ranks(DPProposal())).is_busy:
            decision = Decision([], agreed.draft_len, bool(agreed.runs_draft), [])
        return ranks.broadcast_object(decision)

    def end_step(self) -> None:
        plan, self._plan = self._plan, None
        if plan and self.budget.has_proposals(plan):
            self.timer.fetch_proposals(plan)

    def _decide(
        self, batch: DecodeBatchInfo, must_draft: bool, report: WorkerStepStats
    ) -> Decision:
        budget, timer = self.budget, self.timer
        if isinstance(budget, Budget):
            if self._latest:
                budget.commit_repeats(self._latest, self._num_repeats)
            self._num_repeats = self._most_repeats = 0
            timer.end_step()
            self._observe(report)
        for earlier, arrived in timer.earlier_proposals():
            budget.learn(earlier, arrived)

        proposals = timer.current_proposals()
        plan = budget.plan(batch, proposals)
        if must_draft and batch.num_reserved:
            plan.runs_draft = True
            plan.skips_draft[:] = False
        draft_len = max(plan.draft_lens.tolist(), default=0)
        if isinstance(budget, Budget):
            report.speculating_loads = budget.loads_to_speculate_at(must_draft)
        if self.has_dp_ranks:
            plan, draft_len = self._agree(plan, draft_len, report)
        budget.commit(plan)
        if isinstance(budget, Budget):
            timer.time_step(plan)
        self._latest = plan
        self._plan = plan if proposals is None else None
        skipped = plan.skips_draft.nonzero()[0].tolist()
        return Decision(plan.draft_lens.tolist(), draft_len, plan.runs_draft, skipped)

    def _agree(
        self, plan: BudgetPlan, draft_len: int, report: WorkerStepStats
    ) -> tuple[BudgetPlan, int]:
        """This rank's plan, as the step will run beside the other ranks'."""
        batch, count = plan.batch, len(plan.draft_lens)
        own = DPProposal(
            is_busy=True,
            speculating=int(batch.speculates.sum()),
            decoding=count,
            num_prefill_tokens=batch.num_prefill_tokens,
            draft_len=draft_len,
            runs_draft=plan.runs_draft,
            longest_offered=batch.graph_draft_lens[-1] if batch.graph_draft_lens else MAX_NODES,
            wants_proposals=batch.load in (report.speculating_loads or ()),
        )
        agreed = agree_across_data_ranks(own)
        if report.speculating_loads is not None:  # Every scheduler must reserve alike.
            report.speculating_loads = self._all_loads if agreed.wants_proposals else frozenset()
        batch = replace(batch, num_prefill_tokens=agreed.num_prefill_tokens)
        if batch.graph_draft_lens is not None:
            draft_len = min(agreed.draft_len, batch.graph_draft_lens[-1])
            padded = agreed.decoding + cudagraph_sizes.count_padding(self._config, agreed.decoding)
            batch = replace(batch, padding=padded - count)
            plan = replace(plan, draft_lens=np.full(count, draft_len))
        return replace(plan, batch=batch, runs_draft=bool(agreed.runs_draft)), draft_len
