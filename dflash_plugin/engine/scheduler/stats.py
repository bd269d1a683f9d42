"""Carries each step's counts from the worker, through the scheduler, to `metrics.py`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields
from enum import StrEnum
from operator import add, attrgetter
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput

from dflash_kernels.matches.branches import NUM_SOURCES
from dflash_plugin.engine.compat.patch import add_fields, set_fields
from dflash_plugin.engine.scheduler.plain_time import PlainSchedule

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler

    from dflash_plugin.budget.estimate import PlainTime


class ChainReason(StrEnum):
    """Why a request is verified as a chain. The log has the details."""

    OPTIONS = "options"
    SAMPLER = "sampler"
    TARGET = "target"
    TREE_CHECK = "proof"
    LOGITS_PROCESSOR = "logits_processor"


@dataclass
class WorkerStepStats:
    """The worker's. Its times are of earlier steps, as the device reports them."""

    speculating_loads: frozenset[int] | None = None  # For `reservation.py`. None with no budget.
    is_plain: bool = False
    is_repeat: bool = False  # Of the last step's plan. A later report has its time.
    ran_draft: bool = False
    skipped_draft: bool = False
    verified_rows: int = 0
    chain_reasons: list[str] = field(default_factory=list)  # One for each new request on chains.
    opted_out: frozenset[str] = frozenset()
    decoding: list[str] = field(default_factory=list)
    num_ngram_accepted: np.ndarray | None = None  # By req_idx, and by lookup's source.
    idx_mapping: np.ndarray | None = None
    seconds: float = 0.0
    prompt_seconds: float = 0.0
    plain: PlainTime | None = None  # The latest.


@dataclass
class Counts:
    """What the scheduler makes of a report."""

    draft_tokens: int = 0
    lookup_tokens: int = 0
    history_tokens: int = 0
    prediction_tokens: int = 0
    steps: int = 0
    draft_passes: int = 0
    rested_steps: int = 0
    plain_steps: int = 0
    request_steps: int = 0
    verified_rows: int = 0
    seconds: float = 0.0
    plain_seconds: float = 0.0
    chain_requests: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True, repr=False, eq=False)
class DFlashRunnerOutput(ModelRunnerOutput):
    dflash: WorkerStepStats | None = None


@dataclass(slots=True, repr=False, eq=False)
class DFlashSchedulerStats(SchedulerStats):
    dflash: Counts | None = None


_Extended = TypeVar("_Extended", DFlashRunnerOutput, DFlashSchedulerStats)
_VLLM_FIELDS = {
    DFlashRunnerOutput: attrgetter(*(each.name for each in fields(ModelRunnerOutput))),
    DFlashSchedulerStats: attrgetter(*(each.name for each in fields(SchedulerStats))),
}


def extend(original: object, kind: type[_Extended], ours: WorkerStepStats | Counts) -> _Extended:
    """vLLM's records take no further field, so ours goes in a copy."""
    return kind(*_VLLM_FIELDS[kind](original), ours)


def _advance_plain_schedule(
    scheduler: Scheduler, output: DFlashRunnerOutput, report: WorkerStepStats
) -> float:
    if not hasattr(scheduler, "dflash_plain_schedule"):
        add_fields(scheduler, dflash_plain_schedule=PlainSchedule())
    if report.is_repeat:
        scheduler.dflash_plain_schedule.repeat()
        return 0.0
    sampled = dict(zip(output.req_ids, map(len, output.sampled_token_ids), strict=True))
    num_tokens = {req_id: sampled[req_id] for req_id in report.decoding}
    return scheduler.dflash_plain_schedule.advance(num_tokens, report.plain)


class StatsCollector:
    """Made before the scheduler takes in a step's output, since requests then finish."""

    def __init__(
        self, scheduler: Scheduler, step: SchedulerOutput, output: DFlashRunnerOutput
    ) -> None:
        assert output.dflash is not None
        self._report = report = output.dflash

        def is_running(req_id: str) -> bool:
            """A step may run on after its request has ended."""
            request = scheduler.requests.get(req_id)
            return request is not None and not request.is_finished()

        def is_counted(req_id: str) -> bool:
            """As vLLM counts its own."""
            return is_running(req_id) and req_id in step.scheduled_spec_decode_tokens

        self._request_steps = sum(
            is_running(r) for r in report.decoding if r not in report.opted_out
        )
        self._plain_seconds = 0.0
        if report.speculating_loads is not None:
            self._plain_seconds = _advance_plain_schedule(scheduler, output, report)
        self._opted_out = sum(map(is_counted, report.opted_out))
        self._num_ngram = [0] * NUM_SOURCES
        if report.num_ngram_accepted is not None:
            num_ngram = report.num_ngram_accepted[report.idx_mapping].tolist()
            for req_id, counts in zip(output.req_ids, num_ngram, strict=True):
                if any(counts) and is_counted(req_id):
                    self._num_ngram = list(map(add, self._num_ngram, counts))

    def add_to(self, stats: SchedulerStats) -> DFlashSchedulerStats:
        report, accepted = self._report, 0
        if speculation := stats.spec_decoding_stats:
            accepted = speculation.num_accepted_tokens
            set_fields(speculation, num_drafts=speculation.num_drafts - self._opted_out)
            if speculation.num_drafts <= 0:
                set_fields(stats, spec_decoding_stats=None)
        by_source: list[int] = []
        for count in self._num_ngram:
            by_source.append(min(count, accepted - sum(by_source)))
        own_text, history, prediction = by_source
        counts = Counts(
            draft_tokens=accepted - sum(by_source),
            lookup_tokens=own_text,
            history_tokens=history,
            prediction_tokens=prediction,
            steps=1,
            draft_passes=int(report.ran_draft),
            rested_steps=int(report.skipped_draft),
            plain_steps=int(report.is_plain),
            request_steps=self._request_steps,
            verified_rows=report.verified_rows,
            seconds=report.seconds,
            plain_seconds=report.prompt_seconds + self._plain_seconds,
            chain_requests=dict(Counter(report.chain_reasons)) if report.chain_reasons else {},
        )
        return extend(stats, DFlashSchedulerStats, counts)
