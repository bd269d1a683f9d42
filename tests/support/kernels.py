"""One set of examples for a kernel's Triton code and for its native twin."""

import itertools
import os

import torch

from dflash_kernels.checks import compare
from dflash_kernels.examples import Shape

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A GPU compiles a kernel anew for nearly every example, so a short check may ask for fewer.
COUNT = int(os.environ.get("KERNEL_EXAMPLES", "60"))


def assert_equals_reference(op, implementation, device):
    for seed, dtype in zip(range(COUNT), itertools.cycle(DTYPES)):
        try:
            compare(op, implementation, Shape.small(seed, dtype), seed, device)
        except AssertionError as error:
            error.add_note(f"With seed {seed} and {dtype}.")
            raise
