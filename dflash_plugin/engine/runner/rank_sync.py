"""Feeds the budget with what the device reports, and settles its plan with the other ranks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from dflash_plugin.budget.choices import Batch
from dflash_plugin.budget.policy import Budget, FixedBudget, Plan
from dflash_plugin.engine.config import cudagraph_sizes
from dflash_plugin.engine.runner.dp_sync import Vote, agree_across_data_ranks
from dflash_plugin.engine.runner.timing import Meter
from dflash_plugin.engine.scheduler.stats import StepReport


class Decision(NamedTuple):
    """The same on all tensor-parallel ranks."""

    widths: list[int]  # For the batch's requests.
    width: int  # With a ladder, for any other request that is to keep the batch on its graph.
    runs_draft: bool
    resting: list[int]  # Places in the batch.


class Steering:
    """Only the first tensor-parallel rank consults its budget and meter."""

    def __init__(self, config: VllmConfig, budget: FixedBudget, meter: Meter) -> None:
        self._config = config
        self.budget = budget
        self.meter = meter
        self._plan: Plan | None = None  # Of this step, if its proposals must be fetched.

    @property
    def _is_in_lockstep(self) -> bool:
        return self._config.parallel_config.data_parallel_size > 1

    def decide(self, batch: Batch, must_draft: bool, report: StepReport) -> Decision:
        ranks = get_tp_group()
        own = self._decide(batch, must_draft, report) if ranks.rank_in_group == 0 else None
        return ranks.broadcast_object(own)

    def follow_busy_ranks(self) -> Decision | None:
        """For a step with no real request. None if no rank has one."""
        self.meter.ignore_step()
        if not self._is_in_lockstep:
            return None
        ranks, decision = get_tp_group(), None
        if ranks.rank_in_group == 0 and (vote := agree_across_data_ranks(Vote())).is_busy:
            decision = Decision([], vote.width, bool(vote.runs_draft), [])
        return ranks.broadcast_object(decision)

    def end_step(self) -> None:
        plan, self._plan = self._plan, None
        if plan and self.budget.has_proposals(plan):
            self.meter.fetch_proposals(plan)

    def _decide(self, batch: Batch, must_draft: bool, report: StepReport) -> Decision:
        budget, meter = self.budget, self.meter
        if isinstance(budget, Budget):
            for earlier, timing in meter.timings():
                report.add_time(timing.seconds, budget.observe(earlier, timing))
        for earlier, arrived in meter.earlier_proposals():
            budget.learn(earlier, arrived)

        proposals = meter.current_proposals()
        plan = budget.plan(batch, proposals)
        if must_draft:
            plan.runs_draft = True
            plan.is_resting[:] = False
        width = max(plan.widths.tolist(), default=0)
        if self._is_in_lockstep:
            plan, width = self._agree(plan, width)
        budget.commit(plan)
        if isinstance(budget, Budget):
            meter.time_step(plan)
        self._plan = plan if proposals is None else None
        resting = plan.is_resting.nonzero()[0].tolist()
        return Decision(plan.widths.tolist(), width, plan.runs_draft, resting)

    def _agree(self, plan: Plan, width: int) -> tuple[Plan, int]:
        """This rank's plan, as the step will run beside the other ranks'."""
        batch, count = plan.batch, len(plan.widths)
        own = Vote(
            is_busy=True,
            speculating=int(batch.speculates.sum()),
            decoding=count,
            prompt_rows=batch.prompt_rows,
            width=width,
            runs_draft=plan.runs_draft,
        )
        vote = agree_across_data_ranks(own)
        batch = replace(batch, prompt_rows=vote.prompt_rows)
        if batch.ladder is not None:
            width = min(vote.width, batch.ladder[-1])
            padding = (
                vote.decoding + cudagraph_sizes.count_padding(self._config, vote.decoding) - count
            )
            batch = replace(batch, padding=padding)
            plan = replace(plan, widths=np.full(count, width))
        return replace(plan, batch=batch, runs_draft=bool(vote.runs_draft)), width
