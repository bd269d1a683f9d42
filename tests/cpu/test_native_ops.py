"""The native version of each of our kernels equals its reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_kernels.checks import ALL_OPS, compare
from dflash_kernels.examples import Shape
from dflash_plugin.cpu.native.ops import native_of


@pytest.mark.parametrize("op", ALL_OPS, ids=repr)
@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**20),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_native_equals_reference_on_odd_shapes(op, seed, dtype):
    compare(op, native_of(op), Shape.small(seed, dtype), seed, "cpu")
