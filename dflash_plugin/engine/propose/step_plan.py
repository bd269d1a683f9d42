"""What the budget asks of the proposals with which a step ends."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple


class StepPlan(NamedTuple):
    runs_draft: bool = True
    skipped: frozenset[str] = frozenset()  # Requests that stay out of the draft pass.
    opted_out: frozenset[str] = frozenset()
    timer: AbstractContextManager[None] = nullcontext()  # For all of `propose`.
    draft_timer: AbstractContextManager[None] = nullcontext()
