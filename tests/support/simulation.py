"""A seeded machine whose costs the budget is not told, and traffic for it."""

from collections import deque
from typing import NamedTuple

import numpy as np

from dflash_plugin.budget.acceptance import Proposals
from dflash_plugin.budget.choices import DecodeBatchInfo
from dflash_plugin.budget.estimate import Timing
from dflash_plugin.budget.plain_decoding import load_of
from dflash_plugin.budget.policy import Budget

NODES = 31
GRAPH_DRAFT_LENS = (0, 1, 3, 7, 15, 31)
GOOD, USELESS = 0.75, 0.002  # The first node's usual chance.
_LAG = 2  # The steps by which a GPU's readings trail the host.


def dense(rows):
    """The weights take as long to read as 150 rows take to multiply."""
    return 0.006 * np.hypot(1, rows / 150)


def experts(rows):
    """Each row reads 8 of 256."""
    return 0.003 + 0.011 * (1 - (1 - 8 / 256) ** rows) + rows * 1.2e-5


def stepped(rows):
    return 0.004 + 0.003 * np.ceil(rows / 64)


def few_free_rows(rows):
    return 0.012 + 0.0015 * max(rows - 6, 0)


def cheap_draft(one_row, contexts):
    return 0.12 * one_row * np.hypot(1, len(contexts) / 10) + 1e-5 * contexts.sum()


def draft_bound_by_compute(one_row, contexts):
    return 0.001 + 0.0008 * len(contexts)


def draft_with_dear_attention(one_row, contexts):
    return cheap_draft(one_row, contexts) + 1e-4 * contexts.sum()


class Result(NamedTuple):
    rate: float  # Tokens per second, at the machine's usual pace.
    drafted: np.ndarray  # The share of steps in which each request was in the draft pass.
    draft_lens: np.ndarray  # Their means.
    estimate: float | None  # Of the speed-up.
    is_plain: np.ndarray  # For each step.
    seconds: float


class Machine:
    """With a scheduler, which learns the budget's wishes a step or two late."""

    def __init__(self, by_rows, lags=False, slow_pace=1.0, draft=cheap_draft, overhead=0.0):
        """`overhead` is what proposing adds to a step, as a share of a plain step of its size."""
        self.budget = Budget(128, NODES, has_draft=True, has_lookup=False)
        self._by_rows = by_rows
        self._lags = lags
        self._slow_pace = slow_pace
        self._draft = draft
        self._overhead = overhead
        self._noise = np.random.default_rng(0)
        self._is_slow = False
        self._wishes = deque([frozenset()] * _LAG)
        self._in_flight = deque()

    def _seconds(self, contexts, draft_lens, is_drafted):
        """Of verifying, and of drafting."""
        one_row = self._by_rows(1)
        verify = self._by_rows(len(draft_lens) + draft_lens.sum())
        verify += one_row * (0.004 * contexts.sum() + 0.0004 * draft_lens @ contexts)
        if not is_drafted.any():
            return verify, 0.0
        verify += self._overhead * self._by_rows(len(contexts))
        return verify, self._draft(one_row, contexts[is_drafted])

    def _propose(self, first_probs):
        """Some passages are harder than others."""
        first = first_probs * self._noise.uniform(0.7, 1.3, len(first_probs))
        return first[:, None] * (1 + np.arange(NODES)) ** (first[:, None] - 1.6)

    def _clock(self):
        self._is_slow ^= self._noise.random() < 0.03
        stall = 20 if self._noise.random() < 0.01 else 1
        return self._noise.uniform(0.95, 1.05) * stall * (self._slow_pace if self._is_slow else 1)

    def fixed_rate(self, phases, contexts, draft_len):
        """With width 0, that of plain decoding."""
        draft_lens, is_drafted = (
            np.full(len(contexts), draft_len),
            np.full(len(contexts), draft_len > 0),
        )
        node_probs = np.repeat(np.ravel(phases), 500)
        tokens = len(contexts) * (1 + self._propose(node_probs)[:, :draft_len].sum(1).mean())
        return tokens / sum(self._seconds(np.array(contexts), draft_lens, is_drafted))

    def _batch(self, contexts, holds_proposals):
        count = len(contexts)
        proposes = load_of(count) in self._wishes.popleft()
        lens = GRAPH_DRAFT_LENS if self._lags else None
        return DecodeBatchInfo(
            req_idx=np.arange(count),
            contexts=np.array(contexts),
            limits=np.full(count, NODES * holds_proposals),
            speculates=np.full(count, proposes),
            graph_draft_lens=lens if holds_proposals else lens and lens[:1],
            num_reserved=NODES * proposes,
            next_graph_draft_lens=lens,
        )

    def serve(self, phases, contexts, steps, lifetime=300):
        """Each of `phases` is the first node's chance, for all requests or for each."""
        budget, count, in_flight = self.budget, len(contexts), self._in_flight
        probs, holds_proposals, is_plain = np.zeros((count, NODES)), False, []
        tokens = elapsed = clocked = plain = drafted = all_widths = 0
        for step in range(steps):
            batch = self._batch(contexts, holds_proposals)
            plan = budget.plan(batch, None if self._lags else Proposals(probs, 0 * probs))
            budget.commit(plan)
            self._wishes.append(budget.loads_to_speculate_at())
            for req_idx in range(count):
                if step == 0 or (step + 37 * req_idx) % lifetime == 0:
                    budget.add_request(req_idx)
            accepted = probs[np.arange(NODES) < plan.draft_lens[:, None]].sum()
            node_probs = np.broadcast_to(phases[step * len(phases) // steps], count)
            probs = self._propose(node_probs) * plan.is_drafted()[:, None]
            holds_proposals = batch.num_reserved > 0
            verify, draft = self._seconds(batch.contexts, plan.draft_lens, plan.is_drafted())
            seconds_per_unit = self._clock()
            timing = Timing((verify + draft) * seconds_per_unit, draft * seconds_per_unit)
            is_stalled = seconds_per_unit > 10
            in_flight.append((plan, timing, Proposals(probs, 0 * probs), accepted, is_stalled))
            if len(in_flight) >= (_LAG if self._lags else 1):
                done, timing, proposals, its_accepted, is_stalled = in_flight.popleft()
                if (times := budget.observe(done, timing)) and not is_stalled:
                    clocked += timing.seconds
                    decoded = len(done.draft_lens)
                    plain += times.of(decoded) * (1 + its_accepted / decoded)
                if self._lags and budget.has_proposals(done):
                    budget.learn(done, proposals)
            tokens += count + accepted
            elapsed += verify + draft
            drafted += plan.is_drafted()
            all_widths += plan.draft_lens
            is_plain.append(batch.is_plain(plan.draft_lens))
        estimate = plain / clocked if clocked else None
        shares = (drafted / steps, all_widths / steps)
        return Result(tokens / elapsed, *shares, estimate, np.array(is_plain), elapsed)
