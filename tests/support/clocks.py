"""Timings that a test chooses. A tiny model's real ones are all overhead and noise."""

import math
import os
from dataclasses import dataclass
from functools import cache

import pytest

from dflash_plugin.budget.estimate import Timing
from dflash_plugin.engine.runner.timing import StepTimer


@dataclass
class Prices:
    """As shares of a step of one row."""

    free_rows: int
    row: float
    draft: float
    proposing: float = 0.0  # What any step pays that ends with proposals.


def price_steps(monkeypatch, **given):
    """Each timing still arrives when the meter has it. Change the result to change the machine."""
    prices, timings = Prices(**given), StepTimer.timings

    def priced(timer):
        for plan, real in timings(timer):
            rows = plan.batch.features(plan.draft_lens).rows if len(plan.draft_lens) else 0
            verify = 1 + prices.row * max(rows - prices.free_rows, 0)
            verify += prices.proposing * plan.batch.speculates.any()
            draft = prices.draft if real.draft_seconds else 0
            yield plan, Timing((verify + draft) / 100, draft / 100, num_steps=real.num_steps)

    monkeypatch.setattr(StepTimer, "timings", priced)
    return prices


def _usual_route_price(choice, size, context):
    """Both routes then run in a test whose batch changes."""
    return 1 if choice.is_split == (size.num_reqs > 1) else 2


def price_routes(monkeypatch, price=_usual_route_price, is_kept=False):
    """`price` takes a choice, a size and a context's length. Returns a list that gains each."""
    import dflash_plugin.cpu.worker  # noqa: F401 (its stand-ins for streams must come first)
    from dflash_plugin.engine.verify.layers.attention import timing_cache, trials, tuning

    asked = []

    def priced(_, *trial):
        asked.append(trial)
        return price(*trial)

    monkeypatch.setattr(trials.Trials, "time", priced)
    monkeypatch.setattr(tuning, "SECONDS", math.inf)
    if not is_kept:  # Another test's prices must not be found.
        monkeypatch.setattr(timing_cache, "read_timings", lambda *_: {})
        monkeypatch.setattr(timing_cache, "write_timings", lambda *_: None)
    return asked


@cache
def plant_usual_prices():
    """`site/` makes this a vLLM plugin in each process of a test. Benchmarks keep the clock."""
    if "PYTEST_VERSION" in os.environ:
        price_steps(pytest.MonkeyPatch(), free_rows=16, row=0.03, draft=0.1)
        if os.environ.get("DFLASH_PLUGIN_CPU_PATH") == "gpu":
            price_routes(pytest.MonkeyPatch())
