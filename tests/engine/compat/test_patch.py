"""A change to vLLM either takes effect or says why it cannot."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from dflash_plugin.engine.compat.patch import (
    Patch,
    PatchError,
    add_fields,
    all_or_none,
    find_refused_call,
    set_fields,
)


@pytest.fixture
def stock(monkeypatch):
    class Base:
        def step(self, batch, early=False):
            return [batch, early]

        @classmethod
        def make(cls, size):
            return [cls.__name__, size]

    module = ModuleType("stock")
    module.Runner, module.limit = type("Runner", (Base,), {}), 3
    monkeypatch.setitem(sys.modules, "stock", module)
    return module


def patch(target):
    return Patch(f"stock.{target}", cause="a test", until="it ends")


def test_a_wrapper_gets_the_original_once(stock):
    def step(original, runner, batch, early=False):
        return [*original(runner, batch, early), "ours"]

    patch("Runner.step").wrap(step)
    patch("Runner.make").wrap(lambda original, cls, size: original(cls, 2 * size))
    assert stock.Runner().step(1, early=True) == [1, True, "ours"]
    assert stock.Runner.make(4) == ["Runner", 8]
    with pytest.raises(PatchError, match="changed already"):
        patch("Runner.step").wrap(step)


@pytest.mark.parametrize("target", ["Runner.stride", "Worker.step", "limits"])
def test_a_target_that_is_gone_is_named(target, stock):
    assert not patch(target).exists()
    with pytest.raises(PatchError, match=f"cannot change stock.{target} in this vLLM"):
        patch(target).replace(0)


def test_a_wrapper_of_another_signature_is_refused(stock):
    with pytest.raises(PatchError, match="ours does not take early"):
        patch("Runner.step").wrap(lambda original, runner, batch: None)
    assert stock.Runner().step(1) == [1, False]


def test_after_an_error_no_patch_of_the_block_stays(stock):
    with pytest.raises(PatchError), all_or_none():
        patch("limit").replace(9)
        patch("Runner.step").wrap(lambda original, *args, **kwargs: None)
        assert stock.limit == 9 and stock.Runner().step(1) is None
        patch("gone").replace(0)
    assert stock.limit == 3 and "step" not in vars(stock.Runner)
    with all_or_none():
        patch("limit").replace(9)
    assert stock.limit == 9


def test_a_field_must_be_vllms_to_be_set_and_not_to_be_added():
    record = SimpleNamespace(size=1)
    set_fields(record, size=2)
    add_fields(record, padding=3)
    assert vars(record) == {"size": 2, "padding": 3}
    with pytest.raises(PatchError, match=r"SimpleNamespace\.length in this vLLM: it is gone"):
        set_fields(record, length=2)
    with pytest.raises(PatchError, match="vLLM now uses that name"):
        add_fields(record, size=2)


@pytest.mark.parametrize(
    ("ours", "fault"),
    [
        (lambda a, b=0, *, c=0: 0, None),
        (lambda a, *args, **kwargs: 0, None),
        (lambda a, b=0, c=0, d=0: 0, None),
        (lambda b, a=0, *, c=0: 0, "takes b in the place of a"),
        (lambda a, *, b=0, c=0: 0, "does not take b by position"),
        (lambda a, b=0: 0, "does not take c"),
        (lambda a, b, *, c=0: 0, "needs b"),
        (lambda a, b=0, *, c=0, d: 0, "needs d"),
    ],
)
def test_ours_must_take_every_call_that_theirs_does(ours, fault):
    assert find_refused_call(ours, lambda a, b=0, *, c=0: 0, is_method=False) == fault
