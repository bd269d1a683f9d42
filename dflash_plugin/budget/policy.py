"""From probabilities and timings to a plan: the nodes to verify, and the requests to draft for.

Each step maximises its own expected tokens per second. A price for time taken from recent steps
would be wrong: a token that is not won now must be won next, at this passage's rate.

A device that can be read at once passes its proposals to `plan`. One that runs behind the host
passes them to `learn` when they arrive, and `plan` goes by what they lead it to expect.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dflash_plugin.budget.acceptance import Outlook, Proposals
from dflash_plugin.budget.choices import LEAST_CHANCE, Batch, Menu, make_menu, within_limits
from dflash_plugin.budget.cost_model import Costs, Load
from dflash_plugin.budget.draft_skipping import BatchRests, RequestRests
from dflash_plugin.budget.exploration import Probes

_LEAST_PASSES = 8  # Before the draft is judged. Until then, the cost of rows is a guess.
_FEW_ROWS = 8


@dataclass(slots=True)
class Plan:
    step: int
    batch: Batch
    widths: np.ndarray  # The nodes that this step verifies for each request.
    runs_draft: bool  # At the step's end. A prompt that ends in the step takes part.
    is_resting: np.ndarray  # The requests that stay out of that pass.

    def is_drafted(self) -> np.ndarray:
        return self.batch.speculates & ~self.is_resting & self.runs_draft


class Timing(NamedTuple):
    seconds: float  # Of a whole step.
    draft_seconds: float  # Of its draft pass, or 0.
    upkeep_seconds: float = 0.0  # Of planning, lookup and the draft's context, which never rest.


class PlainTime(NamedTuple):
    """What plain decoding would have taken for a step's work."""

    step_seconds: float  # For its prompts, and one token for each request.
    token_seconds: float  # For each further token.


def _draft_load(contexts: np.ndarray) -> Load:
    return Load(len(contexts), sum(contexts.tolist()), rows=len(contexts))


class FixedBudget:
    """Always drafts, and verifies every node that is proposed."""

    def __init__(self, max_num_reqs: int, nodes: int, has_draft: bool, has_lookup: bool) -> None:
        self._has_draft = has_draft
        self._has_lookup = has_lookup
        self._with_draft = Outlook(max_num_reqs, nodes)
        self._with_lookup = Outlook(max_num_reqs, nodes)
        self._holds_draft = np.zeros(max_num_reqs, dtype=bool)  # As its latest proposal.
        self._runs_draft = has_draft
        self._step = 0

    def add_request(self, req_idx: int) -> None:
        """Call after `commit`, for the step in which it arrives."""
        self._with_draft.add_request(req_idx, self._step)
        self._with_lookup.add_request(req_idx, self._step)
        self._holds_draft[req_idx] = self._runs_draft

    def plan(self, batch: Batch, proposals: Proposals | None) -> Plan:
        widths = np.zeros(len(batch.req_idx), dtype=np.int64)
        if len(widths):
            probs = within_limits(self._expect(batch, proposals), batch)
            least = LEAST_CHANCE if proposals is None else 0.0  # A mean never quite reaches 0.
            widths = np.count_nonzero(probs > least, axis=1)
            if batch.ladder is not None:
                rung = min(np.searchsorted(batch.ladder, widths.max()), len(batch.ladder) - 1)
                widths[:] = batch.ladder[rung]
        return Plan(self._step + 1, batch, widths, self._has_draft, np.zeros(len(widths), bool))

    def commit(self, plan: Plan) -> None:
        """The plan that the step follows. Another rank may have changed it."""
        self._step = plan.step
        self._runs_draft = plan.runs_draft
        self._holds_draft[plan.batch.req_idx] = plan.is_drafted()

    def has_proposals(self, plan: Plan) -> bool:
        """Whether its step ends with any to learn from."""
        return bool(plan.batch.speculates.any() if self._has_lookup else plan.is_drafted().any())

    def learn(self, plan: Plan, proposals: Proposals) -> None:
        """From the proposals with which the step of `plan` ended."""
        is_drafted = plan.is_drafted()
        drafted = plan.batch.req_idx[is_drafted]
        self._with_draft.learn(plan.step, drafted, proposals.probs[drafted])
        if self._has_lookup:
            req_idx, speculates = plan.batch.req_idx, plan.batch.speculates
            alone = proposals.looked_up(req_idx)
            alone[~is_drafted] = proposals.probs[req_idx[~is_drafted]]
            self._with_lookup.learn(plan.step, req_idx[speculates], alone[speculates])

    def _expect(self, batch: Batch, proposals: Proposals | None) -> np.ndarray:
        """The path probabilities of the nodes that this step can verify."""
        req_idx = batch.req_idx
        if proposals is not None and self._has_lookup:
            return proposals.probs[req_idx]
        return self._mix(req_idx, self._holds_draft[req_idx], proposals)

    def _mix(
        self, req_idx: np.ndarray, is_drafted: np.ndarray, proposals: Proposals | None
    ) -> np.ndarray:
        """The draft's probabilities for some requests, and lookup's for the rest."""
        if proposals is None:
            drafted = self._with_draft.expect(req_idx)
        else:
            drafted = proposals.probs[req_idx]
        if not self._has_lookup:
            return np.where(is_drafted[:, None], drafted, 0)
        if proposals is None:
            return np.where(is_drafted[:, None], drafted, self._with_lookup.expect(req_idx))
        return np.where(is_drafted[:, None], drafted, proposals.looked_up(req_idx))


class Budget(FixedBudget):
    """Verifies and drafts only what pays."""

    def __init__(self, max_num_reqs: int, nodes: int, has_draft: bool, has_lookup: bool) -> None:
        super().__init__(max_num_reqs, nodes, has_draft, has_lookup)
        self._costs = Costs()
        self._draft_costs = Costs()  # In the units of `_costs`.
        self._probes: dict[int, Probes] = defaultdict(Probes)
        self._batch_rests: dict[int, BatchRests] = defaultdict(BatchRests)
        self._request_rests = RequestRests(max_num_reqs)

    def add_request(self, req_idx: int) -> None:
        super().add_request(req_idx)
        self._request_rests.add_request(req_idx)

    def plan(self, batch: Batch, proposals: Proposals | None) -> Plan:
        step, size = self._step + 1, max(len(batch.req_idx), 1).bit_length()
        widths = np.zeros(len(batch.req_idx), dtype=np.int64)
        is_drafted = self._holds_draft[batch.req_idx]
        if len(widths) and (self._has_lookup or any(is_drafted.tolist())):
            menu = make_menu(self._expect(batch, proposals), batch, self._costs)
            rates = menu.rates(self._draft_cost(batch.contexts[is_drafted]))
            rates = rates[: self._count_in_reach(menu)]
            if batch.prompt_rows:
                widths = menu.widths(int(rates.argmax()))
            else:
                widths = menu.widths(self._probes[size].choose(rates, menu.stride))
            if proposals is not None:
                self._judge_draft(batch, is_drafted, proposals, menu)
        runs_draft = self._has_draft and self._batch_rests[size].wants_draft()
        is_resting = self._request_rests.are_resting(step, batch.req_idx)
        return Plan(step, batch, widths, runs_draft, is_resting)

    def learn(self, plan: Plan, proposals: Proposals) -> None:
        super().learn(plan, proposals)
        batch, is_drafted = plan.batch, plan.is_drafted()
        if is_drafted.any():
            menu = make_menu(self._mix(batch.req_idx, is_drafted, None), batch, self._costs)
            self._judge_draft(batch, is_drafted, None, menu)

    def observe(self, plan: Plan, timing: Timing) -> PlainTime:
        """From how long the step of `plan` took."""
        batch, seconds = plan.batch, timing.seconds - timing.draft_seconds
        without_upkeep = PlainTime(max(seconds - timing.upkeep_seconds, 0.0), 0.0)
        if not len(batch.req_idx):
            return without_upkeep
        load = batch.load(plan.widths)
        if not batch.prompt_rows:
            self._costs.observe(load, seconds)
        if not self._costs.observations:
            return without_upkeep

        pace = self._costs.pace()
        if timing.draft_seconds and not batch.prompt_rows:
            drafted = _draft_load(batch.contexts[plan.is_drafted()])
            if drafted.requests:  # Or it ran only for a text that had ended.
                self._draft_costs.observe(drafted, timing.draft_seconds / pace)
        plain = self._costs.of(batch.plain_load())
        for_nodes = pace * (self._costs.of(load) - plain)
        upkeep = 0.0 if batch.prompt_rows else timing.upkeep_seconds  # A prompt's is unusual.
        return PlainTime(
            step_seconds=max(without_upkeep.step_seconds - for_nodes, 0.0),
            token_seconds=max(pace * plain - upkeep, 0.0) / load.requests,
        )

    def _count_in_reach(self, menu: Menu) -> int:
        """The cost of far more rows than were ever timed is a guess, and may be a dear one."""
        most_rows = 2 * max(self._costs.most_rows, menu.rows[0], _FEW_ROWS)
        return int(menu.rows.searchsorted(most_rows, "right"))

    def _draft_cost(self, contexts: np.ndarray) -> float:
        if not len(contexts) or not self._draft_costs.observations:
            return 0.0
        return self._draft_costs.of(_draft_load(contexts)) * self._draft_costs.pace()

    def _judge_draft(
        self, batch: Batch, is_drafted: np.ndarray, proposals: Proposals | None, menu: Menu
    ) -> None:
        """Compares `menu`, which the draft pass made possible, with what lookup alone offers."""
        requests, contexts = len(batch.req_idx), batch.contexts[is_drafted]
        if not len(contexts) or self._draft_costs.observations < _LEAST_PASSES:
            return
        rests = self._batch_rests[requests.bit_length()]
        if batch.prompt_rows or not batch.limits.any() or not rests.is_due():
            return
        cost = self._draft_cost(contexts)
        rates = menu.rates(cost)
        looked_up = self._mix(batch.req_idx, np.zeros_like(is_drafted), proposals)
        without = make_menu(looked_up, batch, self._costs)
        best, best_without = int(rates.argmax()), int(without.rates(0).argmax())
        rate_without = without.tokens[best_without] / without.costs[best_without]
        time_saved = menu.tokens[best] / rate_without - menu.costs[best]
        retry_cost = self._draft_cost(batch.contexts) / without.costs[best_without]
        rests.judge(max(time_saved / cost - 1, -1), len(contexts), retry_cost)

        if requests > 1:
            added = self._mix(batch.req_idx, is_drafted, proposals) - looked_up
            gains = within_limits(added, replace(batch, limits=menu.widths(best))).sum(1)
            costs = self._own_draft_costs(contexts) * rates[best]
            self._request_rests.judge(
                self._step, batch.req_idx[is_drafted], gains[is_drafted], costs
            )

    def _own_draft_costs(self, contexts: np.ndarray) -> np.ndarray:
        """What the pass would save without each of its requests."""
        costs, count = self._draft_costs, len(contexts)
        for_row = costs.of_rows(count) - costs.of_rows(count - 1)
        return (costs.prices.request + for_row + costs.prices.context * contexts) * costs.pace()
