"""What the budget asks of the proposals with which a step ends."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple


class BatchSplit(NamedTuple):
    """A batch's rows, by who proposes for them. The rest get no proposal."""

    drafted: list[int]
    looked_up: list[int]


class StepPlan(NamedTuple):
    runs_draft: bool = True
    skipped: frozenset[str] = frozenset()  # Requests that stay out of the draft pass.
    opted_out: frozenset[str] = frozenset()
    timer: AbstractContextManager[None] = nullcontext()  # For all of `propose`.
    draft_timer: AbstractContextManager[None] = nullcontext()

    def split_batch(self, req_ids: list[str], has_lookup: bool) -> BatchSplit:
        drafted, others = [], []
        for batch_idx, req_id in enumerate(req_ids):
            if req_id in self.opted_out:
                continue
            if self.runs_draft and req_id not in self.skipped:
                drafted.append(batch_idx)
            else:
                others.append(batch_idx)
        return BatchSplit(drafted, others if has_lookup else [])
