"""Each Triton kernel equals its reference: on a GPU if there is one, else interpreted."""

import pytest
import torch

from dflash_kernels.checks import ALL_OPS, replace_faulty
from dflash_kernels.move_path import move_path
from dflash_kernels.store_context import store_context
from tests.support.kernels import assert_equals_reference

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_kernel_equals_reference_on_odd_shapes(op):
    assert_equals_reference(op, op.triton, DEVICE)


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
