"""The budget, on a simulated machine whose costs it is not told."""

import numpy as np
import pytest

from dflash_plugin.drafting.budget import Budget
from dflash_plugin.drafting.costs import Load

GOOD, USELESS = 0.7 * 0.75 ** np.arange(31), np.full(31, 1e-4)


def seconds(load):
    """Six rows are free."""
    return 0.012 + 0.0015 * max(load.rows - 6, 0) + 0.001 * load.context + 0.002 * load.attended


def serve(budget, probs, contexts, steps=400, width=None):
    """Tokens per second, the share of steps that drafted, and the last widths."""
    noise, contexts = np.random.default_rng(0), np.array(contexts)
    tokens = elapsed = drafts = 0
    for _ in range(steps):
        drafting = budget.wants_draft if width is None else width > 0
        offered, draft = (
            np.tile(probs * drafting, (len(contexts), 1)),
            drafting * (0.001 + 0.0008 * len(contexts)),
        )
        load = Load(len(contexts), len(contexts), contexts.sum(), contexts.sum())
        widths = (
            budget.widths(offered, contexts, load, draft, 0 * offered)
            if width is None
            else np.full(len(contexts), width)
        )
        load = load._replace(
            rows=load.rows + widths.sum(), attended=load.context + widths @ contexts
        )
        budget.costs.observe(
            load, seconds(load) * noise.uniform(0.95, 1.05) * (20 if noise.random() < 0.01 else 1)
        )
        tokens += len(contexts) + sum(probs[:n].sum() for n in widths)
        elapsed, drafts = elapsed + seconds(load) + draft, drafts + drafting
    return tokens / elapsed, drafts / steps, widths


@pytest.mark.parametrize("probs", [GOOD, USELESS], ids=["good", "useless"])
@pytest.mark.parametrize("requests", [1, 4, 16, 64])
def test_it_nears_the_best_fixed_width(requests, probs):
    best = max(serve(Budget(), probs, [0.2] * requests, 1, width)[0] for width in range(32))
    assert serve(Budget(), probs, [0.2] * requests, 1500)[0] > 0.96 * best


def test_drafting_stops_under_load_is_retried_and_comes_back():
    budget = Budget()
    assert serve(budget, GOOD, [0.2])[1] == 1
    assert 0.002 < serve(budget, GOOD, [0.2] * 64, 1000)[1] < 0.1
    assert serve(budget, GOOD, [0.2])[1] > 0.95


def test_a_long_request_gets_fewer_nodes_than_a_short_one():
    budget = Budget()
    for contexts in ([0.1], [6.0], [0.1, 2.0], [0.1, 0.1]):
        serve(budget, GOOD, contexts, 100)
    short, long = serve(budget, GOOD, [0.1, 9.0], 30)[2]
    assert short > long
