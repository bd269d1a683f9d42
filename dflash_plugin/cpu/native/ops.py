"""The native version of each kernel in `dflash_kernels`."""

from dflash_kernels.checks import ALL_OPS
from dflash_kernels.op import Implementation, Op
from dflash_kernels.shortlist_logits import shortlist_logits
from dflash_plugin.cpu.native import (
    attention,
    calibration,
    dflash2,
    draft,
    latent,
    paths,
    recurrent_trees,
    trees,
    truncation,
)

NATIVE_OPS = [op for op in ALL_OPS if op is not shortlist_logits]  # PackedShortlist needs none.


def native_of(op: Op) -> Implementation:
    modules = (
        attention,
        calibration,
        dflash2,
        draft,
        latent,
        paths,
        recurrent_trees,
        trees,
        truncation,
    )
    return next(getattr(module, op.name) for module in modules if hasattr(module, op.name))


def use_native_ops() -> None:
    for op in NATIVE_OPS:
        op.implementation = native_of(op)
