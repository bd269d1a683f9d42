"""Has the scheduler reserve no draft token at the loads where the budget decodes plainly.

It rewrites the scheduler's own table of draft tokens by batch size, so a change of load takes
effect in the step that meets it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dflash_plugin.budget.plain_decoding import load_of
from dflash_plugin.engine.compat.patch import set_fields

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


class Reservation:
    """One for each scheduler."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._configured: list[int] | None = scheduler.dynamic_sd_lookup
        self._loads: frozenset[int] | None = None

    def follow(self, scheduler: Scheduler, speculating_loads: frozenset[int]) -> None:
        if speculating_loads == self._loads:
            return
        self._loads = speculating_loads
        sizes = scheduler.scheduler_config.max_num_seqs + 1
        most = self._configured or [scheduler.num_spec_tokens] * sizes
        table = [n if load_of(size) in speculating_loads else 0 for size, n in enumerate(most)]
        # With no table, vLLM pads an arriving request to the others' rows.
        set_fields(scheduler, dynamic_sd_lookup=self._configured if table == most else table)
