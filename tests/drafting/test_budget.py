"""The budget, on a simulated machine whose costs it is not told."""

import numpy as np
import pytest

from dflash_plugin.drafting.budget import Budget
from dflash_plugin.drafting.costs import Load

GOOD, USELESS = 0.7 * 0.75 ** np.arange(31), np.full(31, 1e-4)


def seconds(load):
    """Six rows are free."""
    return 0.012 + 0.0015 * max(load.rows - 6, 0) + 0.001 * load.context + 0.002 * load.attended


def serve(budget, probs, contexts, steps=400, width=None, slow_pace=1.0, seed=0):
    """Tokens per second at the usual pace, the share of steps that drafted, and the last widths."""
    noise, contexts = np.random.default_rng(seed), np.array(contexts)
    requests, context = len(contexts), contexts.sum()
    tokens = elapsed = drafts = 0
    drafting, is_slow = width != 0, False
    for _ in range(steps):
        is_slow ^= noise.random() < 0.03
        pace = slow_pace if is_slow else 1
        offered = np.tile(probs * drafting, (requests, 1))
        draft = drafting * (0.001 + 0.0008 * requests)
        widths = np.full(requests, width)
        if width is None:
            widths = budget.widths(offered, contexts, requests, draft * pace, (0 * offered).copy)
        load = Load(requests, context, context + widths @ contexts, requests + widths.sum())
        jitter = noise.uniform(0.95, 1.05) * (20 if noise.random() < 0.01 else 1)
        budget.costs.observe(load, seconds(load) * jitter * pace)
        tokens += requests + sum(probs[:n].sum() for n in widths)
        elapsed, drafts = elapsed + seconds(load) + draft, drafts + drafting
        drafting = budget.wants_draft(requests) if width is None else drafting
    return tokens / elapsed, drafts / steps, widths


@pytest.mark.parametrize("slow_pace", [1, 1.7], ids=["steady", "drifting"])
@pytest.mark.parametrize("probs", [GOOD, USELESS], ids=["good", "useless"])
@pytest.mark.parametrize("requests", [1, 4, 16, 64])
def test_it_nears_the_best_fixed_width(requests, probs, slow_pace):
    best = max(serve(Budget(), probs, [0.2] * requests, 1, width)[0] for width in range(32))
    assert serve(Budget(), probs, [0.2] * requests, 1500, None, slow_pace)[0] > 0.98 * best


def test_drafting_stops_under_load_is_retried_and_comes_back():
    budget = Budget()
    assert serve(budget, GOOD, [0.2])[1] == 1
    assert 0.002 < serve(budget, GOOD, [0.2] * 64, 1000)[1] < 0.03
    assert serve(budget, GOOD, [0.2])[1] == 1


def test_a_draft_that_becomes_useful_is_taken_up_again():
    budget = Budget()
    assert serve(budget, USELESS, [0.2], 1000)[1] < 0.06
    assert serve(budget, GOOD, [0.2], 1000)[1] > 0.9


def test_a_load_that_returns_is_not_learnt_again():
    budget = Budget()
    shares = [serve(budget, GOOD, [0.2] * n, 20)[1] for n in (1, 64) * 10]
    assert np.mean(shares[3::2]) < 0.07  # `serve` starts with one pass, which is 0.05.


def test_a_prompt_in_the_step_does_not_make_nodes_look_cheap():
    budget, contexts = Budget(), np.full(8, 0.2)
    serve(budget, GOOD, contexts)
    offered = np.tile(0.95 * 0.9 ** np.arange(31), (8, 1))
    alone, beside_prompt = (budget.widths(offered, contexts, rows, 0, None) for rows in (8, 2000))
    assert 0 < beside_prompt.sum() <= alone.sum()


def test_a_long_request_gets_fewer_nodes_than_a_short_one():
    budget = Budget()
    for contexts in ([0.1], [6.0], [0.1, 2.0], [0.1, 0.1]):
        serve(budget, GOOD, contexts, 100)
    short, long = serve(budget, GOOD, [0.1, 9.0], 30)[2]
    assert short > long
