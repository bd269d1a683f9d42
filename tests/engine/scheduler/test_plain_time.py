"""Plain decoding's time for the requests' tokens, against a count by hand."""

import pytest

from dflash_plugin.budget.cost_model import BATCH_SIZES
from dflash_plugin.budget.estimate import PlainTime
from dflash_plugin.engine.scheduler.plain_time import PlainSchedule

PLAIN = PlainTime(0.0, 10.0 * (BATCH_SIZES > 0) + BATCH_SIZES)


def seconds_of(steps):
    schedule = PlainSchedule()
    return sum(schedule.advance(step, PLAIN) for step in steps)


def test_plain_steps_cost_what_they_took_as_requests_come_and_go():
    steps = [dict.fromkeys(names, 1) for names in ("ab", "abc", "bc", "c", "cd", "", "e")]
    assert seconds_of(steps) == pytest.approx(12 + 13 + 12 + 11 + 12 + 11)


def test_a_request_that_ends_early_would_have_shared_the_others_steps():
    steps = [{"a": 4, "b": 1}] * 2 + [{"b": 1}] * 6
    assert seconds_of(steps) == pytest.approx(8 * 12)
    assert seconds_of([*steps, {"b": 3}]) == pytest.approx(8 * 12 + 3 * 11)


def test_one_that_takes_its_place_goes_on_from_its_end():
    steps = [{"a": 4, "b": 1}, {"c": 4, "b": 1}] + [{"b": 1}] * 6
    assert seconds_of(steps) == pytest.approx(8 * 12)
