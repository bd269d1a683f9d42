"""From probabilities and timings to a plan: the nodes to verify, and the requests to draft for.

Each step maximises its own expected tokens per second. It does not use the mean rate of recent
steps: how many tokens a second buys depends on how predictable the current passage is.

A device that can be read at once passes its proposals to `plan`. One that runs behind the host
passes them to `learn` when they arrive, and `plan` goes by what they lead it to expect.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from dflash_plugin.budget.acceptance import AcceptanceEMA, Proposals
from dflash_plugin.budget.choices import MIN_PROB, DecodeBatchInfo, DraftLenChoices, list_choices
from dflash_plugin.budget.cost_model import CostModel, StepFeatures
from dflash_plugin.budget.draft_skipping import BatchSkipPolicy, RequestSkipPolicy
from dflash_plugin.budget.estimate import PlainTime, PlainTimeEstimator, Timing
from dflash_plugin.budget.exploration import Explorer
from dflash_plugin.budget.plain_decoding import (
    SETTLING_STEPS,
    PlainDecodingPolicy,
    RequestRates,
    payoff_of,
)

_LEAST_PASSES = 4  # Before the draft is rated. Until then, the cost of rows is unknown.
_FEW_ROWS = 8
_LONG_RUN = 12  # After so many plain steps, one plan serves up to as many.
_OVERHEAD_WEIGHT = 0.1


@dataclass(slots=True)
class BudgetPlan:
    step: int
    batch: DecodeBatchInfo
    draft_lens: np.ndarray  # The nodes that this step verifies for each request.
    runs_draft: bool  # At the step's end. A prompt that ends in the step takes part.
    skips_draft: np.ndarray  # The requests that stay out of that pass.

    def is_drafted(self) -> np.ndarray:
        return self.batch.speculates & ~self.skips_draft & self.runs_draft


def _draft_features(contexts: np.ndarray) -> StepFeatures:
    return StepFeatures(len(contexts), sum(contexts.tolist()), rows=len(contexts))


class FixedBudget:
    """Always drafts, and verifies every node that is proposed."""

    def __init__(self, max_num_reqs: int, nodes: int, has_draft: bool, has_lookup: bool) -> None:
        self._has_draft = has_draft
        self._has_lookup = has_lookup
        self._with_draft = AcceptanceEMA(max_num_reqs, nodes)
        self._with_lookup = AcceptanceEMA(max_num_reqs, nodes)
        self._holds_draft = np.zeros(max_num_reqs, dtype=bool)  # As its latest proposal.
        self._runs_draft = has_draft
        self._step = 0

    def add_request(self, req_idx: int) -> None:
        """Call after `commit`, for the step in which it arrives."""
        self._with_draft.add_request(req_idx, self._step)
        self._with_lookup.add_request(req_idx, self._step)
        self._holds_draft[req_idx] = self._runs_draft

    def plan(self, batch: DecodeBatchInfo, proposals: Proposals | None) -> BudgetPlan:
        draft_lens = np.zeros(len(batch.req_idx), dtype=np.int64)
        if len(draft_lens):
            probs = batch.within_limits(self._expect(batch, proposals))
            least = MIN_PROB if proposals is None else 0.0  # A mean never quite reaches 0.
            draft_lens = np.count_nonzero(probs > least, axis=1)
            if (captured := batch.graph_draft_lens) is not None:
                index = min(np.searchsorted(captured, draft_lens.max()), len(captured) - 1)
                draft_lens[:] = captured[index]
        skips_draft = np.zeros(len(draft_lens), dtype=bool)
        return BudgetPlan(self._step + 1, batch, draft_lens, self._has_draft, skips_draft)

    def commit(self, plan: BudgetPlan) -> None:
        """The plan that the step follows. Another rank may have changed it."""
        self._step = plan.step
        self._runs_draft = plan.runs_draft
        self._holds_draft[plan.batch.req_idx] = plan.is_drafted()

    def has_proposals(self, plan: BudgetPlan) -> bool:
        """Whether its step ends with any to learn from."""
        return bool(plan.batch.speculates.any() if self._has_lookup else plan.is_drafted().any())

    def learn(self, plan: BudgetPlan, proposals: Proposals) -> None:
        """From the proposals with which the step of `plan` ended."""
        is_drafted = plan.is_drafted()
        drafted = plan.batch.req_idx[is_drafted]
        self._with_draft.learn(plan.step, drafted, proposals.probs[drafted])
        if self._has_lookup:
            req_idx, speculates = plan.batch.req_idx, plan.batch.speculates
            alone = proposals.looked_up(req_idx)
            alone[~is_drafted] = proposals.probs[req_idx[~is_drafted]]
            self._with_lookup.learn(plan.step, req_idx[speculates], alone[speculates])

    def _expect(self, batch: DecodeBatchInfo, proposals: Proposals | None) -> np.ndarray:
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
    """Chooses the draft lengths, draft passes and plain steps with the most tokens per second."""

    def __init__(
        self,
        max_num_reqs: int,
        nodes: int,
        has_draft: bool,
        has_lookup: bool,
        skips_requests: bool = True,
    ) -> None:
        """`skips_requests` says whether a draft pass can leave some requests out."""
        super().__init__(max_num_reqs, nodes, has_draft, has_lookup)
        self._skips_requests = skips_requests
        self._cost_model = CostModel()
        self._draft_cost_model = CostModel()  # In the units of `_cost_model`.
        # By load, and by whether the step proposes. In the same units.
        self._overheads: dict[tuple[int, bool], float] = {}
        self._estimator = PlainTimeEstimator(self._cost_model)
        self._explorers: dict[int, Explorer] = defaultdict(Explorer)  # These three by load.
        self._batch_skips: dict[int, BatchSkipPolicy] = defaultdict(BatchSkipPolicy)
        self._plain_decoding: dict[int, PlainDecodingPolicy] = defaultdict(PlainDecodingPolicy)
        self._request_skips = RequestSkipPolicy(max_num_reqs)
        self._request_rates = RequestRates(max_num_reqs)
        self._plain_run = SETTLING_STEPS  # Timed steps since the last one that was not plain.

    def add_request(self, req_idx: int) -> None:
        super().add_request(req_idx)
        self._request_skips.add_request(req_idx)
        self._request_rates.add_request(req_idx)

    def loads_to_speculate_at(self, must_draft: bool = False) -> frozenset[int]:
        """At any other, the scheduler is to reserve nothing."""
        return frozenset(
            load
            for load, policy in self._plain_decoding.items()
            if policy.wants_proposals or (must_draft and policy.has_started)
        )

    def plan(self, batch: DecodeBatchInfo, proposals: Proposals | None) -> BudgetPlan:
        step, load = self._step + 1, batch.load
        self._plain_decoding[load].count_step()
        draft_lens = np.zeros(len(batch.req_idx), dtype=np.int64)
        is_drafted = self._holds_draft[batch.req_idx]
        if any(batch.limits.tolist()) and (self._has_lookup or any(is_drafted.tolist())):
            choices = self._list_choices(self._expect(batch, proposals), batch)
            rates = choices.rates(self._draft_cost(batch.contexts[is_drafted]))
            rates = rates[: self._count_allowed(choices)]
            if batch.num_prefill_tokens:
                draft_lens = choices.draft_lens(int(rates.argmax()))
            else:
                draft_lens = choices.draft_lens(self._explorers[load].choose(rates, choices.stride))
            if proposals is not None:
                self._evaluate(batch, is_drafted, proposals, choices)
        proposes = batch.num_reserved > 0 and bool(batch.num_prompts or batch.speculates.any())
        runs_draft = self._has_draft and self._batch_skips[load].wants_draft(proposes)
        skips_draft = self._request_skips.skips_draft(step, batch.req_idx)
        return BudgetPlan(step, batch, draft_lens, runs_draft, skips_draft)

    def count_repeats(self, plan: BudgetPlan) -> int:
        """How many of the next steps may follow the plan of a plain step, if their batch is its."""
        if self._plain_run < _LONG_RUN or plan.batch.num_prefill_tokens:
            return 0
        return min(self._plain_decoding[plan.batch.load].count_plain_steps_left(), _LONG_RUN - 1)

    def commit_repeats(self, plan: BudgetPlan, count: int) -> None:
        self._step += count
        for _ in range(count):
            self._plain_decoding[plan.batch.load].count_step()
            self._batch_skips[plan.batch.load].wants_draft(proposes=False)

    def learn(self, plan: BudgetPlan, proposals: Proposals) -> None:
        super().learn(plan, proposals)
        batch, is_drafted = plan.batch.with_next_limits(), plan.is_drafted()
        choices = self._list_choices(self._mix(batch.req_idx, is_drafted, None), batch)
        self._evaluate(batch, is_drafted, None, choices)

    def observe(self, plan: BudgetPlan, timing: Timing) -> PlainTime | None:
        """From how long the step of `plan` took. None while too few plain steps have run."""
        batch, model = plan.batch, self._cost_model
        is_plain = batch.is_plain(plan.draft_lens)
        self._plain_run = self._plain_run + 1 if is_plain else 0
        if 0 < self._plain_run <= SETTLING_STEPS:
            timing = timing._replace(is_usual=False)
        is_fitted = len(batch.req_idx) and not batch.num_prefill_tokens and timing.is_usual
        if is_fitted:
            model.observe(batch.features(plan.draft_lens), timing.verify_seconds)
            self._plain_decoding[batch.load].count_timing(is_plain)
            unit, key = model.seconds_per_unit(), (batch.load, any(batch.speculates.tolist()))
            overhead = timing.overhead_seconds / unit
            mean = self._overheads.get(key, overhead)
            self._overheads[key] = mean + _OVERHEAD_WEIGHT * (overhead - mean)
            # A pass may also run only for a text that has ended.
            if timing.draft_seconds and len(contexts := batch.contexts[plan.is_drafted()]):
                features = _draft_features(contexts)
                self._draft_cost_model.observe(features, timing.draft_seconds / unit)
        return self._estimator.estimate(batch, plan.draft_lens, timing)

    def _list_choices(self, probs: np.ndarray, batch: DecodeBatchInfo) -> DraftLenChoices:
        choices = list_choices(probs, batch, self._cost_model)
        choices.costs += self._overheads.get((batch.load, True), 0.0)
        return choices

    def _count_allowed(self, choices: DraftLenChoices) -> int:
        """The cost of far more rows than were ever timed is unknown, and may be high."""
        most_rows = 2 * max(self._cost_model.most_rows, choices.rows[0], _FEW_ROWS)
        return int(choices.rows.searchsorted(most_rows, "right"))

    def _draft_cost(self, contexts: np.ndarray) -> float:
        model = self._draft_cost_model
        if not len(contexts) or not model.observations:
            return 0.0
        return model.of(_draft_features(contexts)) * model.seconds_per_unit()

    def _evaluate(
        self,
        batch: DecodeBatchInfo,
        is_drafted: np.ndarray,
        proposals: Proposals | None,
        choices: DraftLenChoices,
    ) -> None:
        """Compares `choices` with plain decoding, and with what lookup alone would offer."""
        contexts, skip_policy = batch.contexts[is_drafted], self._batch_skips[batch.load]
        if batch.num_prefill_tokens or not self._cost_model.observations:
            return
        if len(contexts) and self._draft_cost_model.observations < _LEAST_PASSES:
            return
        draft_cost = self._draft_cost(contexts)
        rates = np.ones(1)
        if len(batch.req_idx) > 1:
            accepted = choices.count_accepted(self._choose_best(choices, draft_cost))
            rates = self._request_rates.update(batch.req_idx, 1 + accepted)
        payoff = self._payoff_over_plain(batch, choices, draft_cost, rates)
        if len(contexts) and skip_policy.is_due():
            without = self._evaluate_draft(batch, is_drafted, proposals, choices)
            if self._has_lookup:  # A draft that does not pay will rest, and lookup go on alone.
                alone = self._payoff_over_plain(batch, without, 0.0, rates)
                payoff = alone if skip_policy.is_skipping else max(payoff, alone)
        self._plain_decoding[batch.load].update(payoff, len(batch.req_idx))

    def _choose_best(self, choices: DraftLenChoices, draft_cost: float) -> int:
        return int(choices.rates(draft_cost)[: self._count_allowed(choices)].argmax())

    def _payoff_over_plain(
        self, batch: DecodeBatchInfo, choices: DraftLenChoices, draft_cost: float, rates: np.ndarray
    ) -> float:
        model, requests = self._cost_model, len(batch.req_idx)
        best = self._choose_best(choices, draft_cost)
        cost = choices.costs[best] + draft_cost
        if not any(batch.speculates.tolist()):  # The step before has paid for proposing.
            cost += model.coefficients.proposes
        plain = model.of(batch.plain_features()) + self._overheads.get((batch.load, False), 0.0)
        fixed_share = min(model.of(StepFeatures(1, 0.0)) / plain, 1.0)
        return payoff_of(choices.tokens[best] / requests, rates, cost / plain, fixed_share)

    def _evaluate_draft(
        self,
        batch: DecodeBatchInfo,
        is_drafted: np.ndarray,
        proposals: Proposals | None,
        choices: DraftLenChoices,
    ) -> DraftLenChoices:
        """Rates the pass that made `choices` possible. Returns those of lookup alone."""
        contexts = batch.contexts[is_drafted]
        cost = self._draft_cost(contexts)
        rates = choices.rates(cost)
        looked_up = self._mix(batch.req_idx, np.zeros_like(is_drafted), proposals)
        without = self._list_choices(looked_up, batch)
        best, best_without = int(rates.argmax()), int(without.rates(0).argmax())
        rate_without = without.tokens[best_without] / without.costs[best_without]
        time_saved = choices.tokens[best] / rate_without - choices.costs[best]
        retry_cost = self._draft_cost(batch.contexts) / without.costs[best_without]
        if self._has_lookup:  # Or a step with no pass is plain decoding.
            payoff = max(time_saved / cost - 1, -1)
            self._batch_skips[batch.load].update(payoff, len(contexts), retry_cost)

        if len(batch.req_idx) > 1 and self._skips_requests:
            added = self._mix(batch.req_idx, is_drafted, proposals) - looked_up
            gains = replace(batch, limits=choices.draft_lens(best)).within_limits(added).sum(1)
            costs = self._own_draft_costs(contexts) * rates[best]
            req_idx = batch.req_idx[is_drafted]
            self._request_skips.update(self._step, req_idx, gains[is_drafted], costs)
        return without

    def _own_draft_costs(self, contexts: np.ndarray) -> np.ndarray:
        """What the pass would save without each of its requests."""
        model, count = self._draft_cost_model, len(contexts)
        for_request = model.coefficients.request + model.of_rows(count) - model.of_rows(count - 1)
        return (for_request + model.coefficients.context * contexts) * model.seconds_per_unit()
