"""Each Triton kernel equals its reference: on a GPU if there is one, else interpreted."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dflash_kernels.attention.move_path import move_path
from dflash_kernels.checks import ALL_OPS, example, replace_faulty, start_up_shapes, tensors_of
from dflash_kernels.dflash.store_context import store_context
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


class ProductsInTf32(TorchDispatchMode):
    """As on a GPU where the process allows that."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_product = op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm")
        if is_product and args[0].dtype == torch.float32:
            args = [(x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in args]
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
def test_no_reference_depends_on_whether_tf32_is_allowed(op):
    shape = start_up_shapes(op, torch.float32, fp8=False)[0]
    exact, allowed = (example(op, shape, 0, DEVICE) for _ in range(2))
    op.reference(**exact)
    with ProductsInTf32():
        op.reference(**allowed)
    torch.testing.assert_close(
        dict(tensors_of(allowed)), dict(tensors_of(exact)), rtol=0, atol=0, equal_nan=True
    )
