"""Each Triton kernel equals its reference: on a GPU if there is one, else interpreted."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_kernels.checks import ALL_OPS, compare, replace_faulty
from dflash_kernels.examples import Shape
from dflash_kernels.move_path import move_path
from dflash_kernels.store_context import store_context

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**20),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_kernel_equals_reference_on_odd_shapes(op, seed, dtype):
    compare(op, op.triton, Shape.small(seed, dtype), seed, DEVICE)


def test_start_up_check_replaces_only_a_faulty_kernel(monkeypatch):
    def forgets_the_norm(**arguments):
        store_context.triton(**{**arguments, "key_norms": torch.ones_like(arguments["key_norms"])})

    monkeypatch.setattr(store_context, "implementation", forgets_the_norm)
    monkeypatch.setattr(move_path, "implementation", move_path.triton)
    faults = replace_faulty((store_context, move_path), torch.float32, DEVICE)
    assert list(faults) == [store_context]
    assert store_context.implementation is store_context.reference
    assert move_path.implementation is move_path.triton


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_start_up_check_notices_a_kernel_that_does_nothing(op, monkeypatch):
    monkeypatch.setattr(op, "implementation", lambda **_: None)
    assert op in replace_faulty((op,), torch.bfloat16, DEVICE)
