"""A seeded machine whose costs the budget is not told, and traffic for it."""

from collections import deque
from typing import NamedTuple

import numpy as np

from dflash_plugin.budget.acceptance import Proposals
from dflash_plugin.budget.choices import DecodeBatchInfo
from dflash_plugin.budget.policy import Budget, Timing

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
    estimate: float  # Of the speed-up.


class Machine:
    def __init__(self, by_rows, lags=False, slow_pace=1.0, draft=cheap_draft):
        self.budget = Budget(128, NODES, has_draft=True, has_lookup=False)
        self._by_rows = by_rows
        self._lags = lags
        self._slow_pace = slow_pace
        self._draft = draft
        self._noise = np.random.default_rng(0)
        self._is_slow = False

    def _seconds(self, contexts, draft_lens, is_drafted):
        """Of verifying, and of drafting."""
        one_row = self._by_rows(1)
        verify = self._by_rows(len(draft_lens) + draft_lens.sum())
        verify += one_row * (0.004 * contexts.sum() + 0.0004 * draft_lens @ contexts)
        if not is_drafted.any():
            return verify, 0.0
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

    def serve(self, phases, contexts, steps, lifetime=300):
        """Each of `phases` is the first node's chance, for all requests or for each."""
        budget, count, in_flight = self.budget, len(contexts), deque()
        batch = DecodeBatchInfo(
            req_idx=np.arange(count),
            contexts=np.array(contexts),
            limits=np.full(count, NODES),
            speculates=np.ones(count, dtype=bool),
            graph_draft_lens=GRAPH_DRAFT_LENS if self._lags else None,
        )
        probs = np.zeros((count, NODES))
        tokens = elapsed = clocked = plain = drafted = all_widths = 0
        for step in range(steps):
            plan = budget.plan(batch, None if self._lags else Proposals(probs, 0 * probs))
            budget.commit(plan)
            for req_idx in range(count):
                if step == 0 or (step + 37 * req_idx) % lifetime == 0:
                    budget.add_request(req_idx)
            accepted = probs[np.arange(NODES) < plan.draft_lens[:, None]].sum()
            node_probs = np.broadcast_to(phases[step * len(phases) // steps], count)
            probs = self._propose(node_probs) * plan.is_drafted()[:, None]
            verify, draft = self._seconds(batch.contexts, plan.draft_lens, plan.is_drafted())
            seconds_per_unit = self._clock()
            timing = Timing((verify + draft) * seconds_per_unit, draft * seconds_per_unit)
            in_flight.append((plan, timing, Proposals(probs, 0 * probs), accepted))
            if len(in_flight) >= (_LAG if self._lags else 1):
                done, timing, proposals, its_accepted = in_flight.popleft()
                times = budget.observe(done, timing)
                if timing.seconds < 10 * (verify + draft):
                    clocked += timing.seconds
                    plain += times.step_seconds + its_accepted * times.token_seconds
                if self._lags:
                    budget.learn(done, proposals)
            tokens += count + accepted
            elapsed += verify + draft
            drafted += plan.is_drafted()
            all_widths += plan.draft_lens
        return Result(tokens / elapsed, drafted / steps, all_widths / steps, plain / clocked)
