"""What the budget asks of the proposals with which a step ends."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple


class Shares(NamedTuple):
    """A batch's rows, by who proposes for them. The rest get no proposal."""

    drafted: list[int]
    looked_up: list[int]


class StepPlan(NamedTuple):
    runs_draft: bool = True
    resting: frozenset[str] = frozenset()  # Requests that stay out of the draft pass.
    opted_out: frozenset[str] = frozenset()
    timer: AbstractContextManager[None] = nullcontext()  # For all of `propose`.
    draft_timer: AbstractContextManager[None] = nullcontext()

    def share_out(self, req_ids: list[str], has_lookup: bool) -> Shares:
        drafted, others = [], []
        for row, req_id in enumerate(req_ids):
            if req_id in self.opted_out:
                continue
            if self.runs_draft and req_id not in self.resting:
                drafted.append(row)
            else:
                others.append(row)
        return Shares(drafted, others if has_lookup else [])
