"""The budget, on simulated machines whose costs it is not told."""

import numpy as np
import pytest

from dflash_plugin.budget.acceptance import Proposals
from dflash_plugin.budget.choices import DecodeBatchInfo
from dflash_plugin.budget.estimate import Timing
from dflash_plugin.budget.plain_decoding import payoff_of
from dflash_plugin.budget.policy import Budget
from tests.support import simulation
from tests.support.marks import slow
from tests.support.simulation import GOOD, GRAPH_DRAFT_LENS, NODES, USELESS, Machine, dense

DRAFTS = {"good": [GOOD], "useless": [USELESS], "changing": [GOOD, USELESS, GOOD]}
on_both_devices = pytest.mark.parametrize("lags", [False, True], ids=["cpu", "gpu"])


def cpu_like(**more):
    return Machine(simulation.few_free_rows, draft=simulation.draft_bound_by_compute, **more)


def best_fixed_rate(machine, phases, contexts, lags):
    draft_lens = GRAPH_DRAFT_LENS if lags else range(NODES + 1)
    return max(machine.fixed_rate(phases, contexts, draft_len) for draft_len in draft_lens)


@on_both_devices
@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("requests", [1, slow(4), 16, slow(48), 128])
@pytest.mark.parametrize("costs", ["dense", "experts", "stepped"])
def test_it_nears_the_best_fixed_choice_and_plain_decoding(costs, requests, draft, lags):
    machine = Machine(getattr(simulation, costs), lags)
    phases, contexts = DRAFTS[draft], [0.5] * requests
    result = machine.serve(phases, contexts, 1500)
    assert result.rate >= 0.95 * best_fixed_rate(machine, phases, contexts, lags)
    assert result.rate >= 0.98 * machine.fixed_rate(phases, contexts, 0)


@pytest.mark.parametrize("slow_pace", [1, 1.7], ids=["steady", "drifting"])
@pytest.mark.parametrize("draft", ["good", "useless"])
@pytest.mark.parametrize("requests", [1, 4, 16, 64])
def test_it_finds_the_few_rows_that_a_cpu_runs_for_free(requests, draft, slow_pace):
    machine, contexts = cpu_like(slow_pace=slow_pace), [0.2] * requests
    result = machine.serve(DRAFTS[draft], contexts, 1500)
    assert result.rate > 0.98 * best_fixed_rate(machine, DRAFTS[draft], contexts, lags=False)


@on_both_devices
@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("requests", [1, 48])
def test_it_estimates_its_speed_up(requests, draft, lags):
    machine, contexts = Machine(dense, lags), [0.5] * requests
    machine.serve([GOOD], contexts, 100)  # There is none at first.
    result = machine.serve(DRAFTS[draft], contexts, 600)
    speed_up = result.rate / machine.fixed_rate(DRAFTS[draft], contexts, 0)
    assert result.estimate == pytest.approx(speed_up, rel=0.05)


def test_its_own_overhead_is_no_part_of_plain_decoding():
    budget = Budget(1, NODES, has_draft=False, has_lookup=True)
    batch = DecodeBatchInfo(np.arange(1), np.ones(1), np.zeros(1, int), np.zeros(1, bool))
    nothing = np.zeros((1, NODES))
    timing = Timing(0.010, draft_seconds=0, overhead_seconds=0.002)
    estimates = [
        budget.observe(budget.plan(batch, Proposals(nothing, nothing)), timing) for _ in range(10)
    ]
    assert estimates[:7] == [None] * 7  # There is too little to go on.
    assert estimates[-1].prompt_seconds == 0 and estimates[-1].of(1) == pytest.approx(0.008)


@on_both_devices
def test_drafting_stops_under_load_is_retried_and_comes_back(lags):
    machine = cpu_like(lags=lags)
    assert machine.serve([GOOD], [0.2], 400).drafted > 0.95  # The others time plain decoding.
    loaded = machine.serve([GOOD], [0.2] * 64, 1000)
    assert 0.002 < loaded.drafted.mean() < 0.03 and loaded.is_plain.mean() > 0.96
    assert not loaded.is_plain[100:].all()
    after = machine.serve([GOOD], [0.2], 400)
    assert after.drafted >= 0.98 and not after.is_plain[3:10].any()


@on_both_devices
def test_a_new_load_starts_with_plain_decoding_and_widens(lags):
    machine = Machine(dense, lags)
    machine.serve([GOOD], [0.5], 200)
    is_plain = machine.serve([GOOD], [0.5] * 8, 30).is_plain
    assert is_plain[:4].all() and not is_plain[10:].any()


@on_both_devices
@pytest.mark.parametrize("draft", ["good", "weak", "useless"])
@pytest.mark.parametrize("costs", ["dense", "experts", "stepped"])
def test_it_follows_a_load_that_rises_and_falls(costs, draft, lags):
    """The fixed choice is the best for each load, with plain decoding among them."""
    machine = Machine(getattr(simulation, costs), lags, overhead=0.05)
    phases = {"weak": [0.35], **DRAFTS}[draft]
    seconds = plain_seconds = best_seconds = 0
    for requests in (1, 4, 16, 64, 128, 48, 12, 2, 128, 1):
        contexts = [0.5] * requests
        result = machine.serve(phases, contexts, 400)
        tokens = result.rate * result.seconds
        seconds += result.seconds
        plain_seconds += tokens / machine.fixed_rate(phases, contexts, 0)
        best_seconds += tokens / best_fixed_rate(machine, phases, contexts, lags)
    print(f"{plain_seconds / seconds:.3f}x plain, {best_seconds / seconds:.1%} of the best")
    assert plain_seconds / seconds >= 0.99 and best_seconds / seconds >= 0.95


@on_both_devices
def test_the_estimate_reads_below_1_where_speculation_is_forced_at_a_loss(lags, monkeypatch):
    machine = Machine(dense, lags, overhead=0.1)
    machine.serve([GOOD], [0.5], 1500)
    monkeypatch.setattr(machine.budget, "loads_to_speculate_at", lambda: frozenset([0]))
    result = machine.serve([USELESS], [0.5], 400)
    speed_up = result.rate / machine.fixed_rate([USELESS], [0.5], 0)
    assert speed_up < 0.9 and result.estimate == pytest.approx(speed_up, rel=0.05)


@on_both_devices
def test_a_draft_that_becomes_useful_is_taken_up_again(lags):
    machine = cpu_like(lags=lags)
    assert machine.serve([USELESS], [0.2], 1000).drafted < 0.06
    assert machine.serve([GOOD], [0.2], 1000).drafted > 0.9


def test_a_gain_for_a_few_requests_does_not_pay_for_slowing_the_others():
    even, uneven = np.ones(16), np.array([4.0] * 4 + [1.0] * 12) / 1.75
    assert payoff_of(1.75, even, cost=1.4, fixed_share=0.5) > 0.25
    assert payoff_of(1.75, uneven, cost=1.4, fixed_share=0.5) < -0.15
    assert payoff_of(1.75, uneven, cost=1.03, fixed_share=0.9) > 0.15  # As on a GPU.


def test_a_load_that_returns_is_not_learnt_again():
    machine = cpu_like()
    shares = [machine.serve([GOOD], [0.2] * count, 20).drafted.mean() for count in (1, 64) * 10]
    assert np.mean(shares[3::2]) < 0.07


def test_a_prompt_in_the_step_does_not_make_nodes_look_cheap(monkeypatch):
    machine, contexts = Machine(simulation.few_free_rows), np.full(8, 0.2)
    monkeypatch.setattr(machine.budget, "loads_to_speculate_at", lambda: frozenset([3]))
    machine.serve([0.95], contexts, 400)
    probs = np.tile(0.95 * 0.9 ** np.arange(NODES), (8, 1))

    def count_nodes(num_prefill_tokens):
        batch = DecodeBatchInfo(
            np.arange(8), contexts, np.full(8, NODES), np.ones(8, bool), num_prefill_tokens
        )
        return machine.budget.plan(batch, Proposals(probs, 0 * probs)).draft_lens.sum()

    assert 0 < count_nodes(num_prefill_tokens=2000) <= count_nodes(num_prefill_tokens=1)


def test_a_long_request_gets_fewer_nodes_than_a_short_one():
    machine = Machine(dense)
    for contexts in ([0.1], [60.0], [0.1, 20.0], [0.1, 0.1]):
        machine.serve([GOOD], contexts, 100)
    short, long = machine.serve([GOOD], [0.1, 200.0], 100).draft_lens
    assert short > long + 3


@on_both_devices
def test_requests_that_the_draft_fails_on_leave_its_pass(lags):
    node_probs = np.array([GOOD] * 24 + [USELESS] * 8)
    drafted = Machine(dense, lags).serve([node_probs], [0.5] * 32, 1000).drafted
    assert drafted[:24].min() > 0.9 and drafted[24:].max() < 0.25


@on_both_devices
def test_a_request_whose_context_makes_drafting_costly_leaves_the_pass(lags):
    machine = Machine(dense, lags, draft=simulation.draft_with_dear_attention)
    for contexts in ([0.5] * 4, [20.0] * 4, [0.5] * 3):
        machine.serve([GOOD], contexts, 100)
    drafted = machine.serve([GOOD], [0.5, 0.5, 0.5, 120.0], 1000).drafted
    assert drafted[:3].min() > 0.9 and drafted[3] < 0.25
