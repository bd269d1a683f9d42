"""The native version of each kernel in `dflash_kernels`."""

from dflash_kernels.checks import ALL_OPS
from dflash_kernels.dflash.shortlist_logits import shortlist_logits
from dflash_kernels.op import Implementation, Op
from dflash_plugin.cpu.native import attention, truncation
from dflash_plugin.cpu.native.ops import calibration, dflash2, draft, gdn, mla, paths, trees

NATIVE_OPS = [op for op in ALL_OPS if op is not shortlist_logits]  # PackedShortlist needs none.


def native_of(op: Op) -> Implementation:
    modules = (
        attention,
        calibration,
        dflash2,
        draft,
        mla,
        paths,
        gdn,
        trees,
        truncation,
    )
    return next(getattr(module, op.name) for module in modules if hasattr(module, op.name))


def use_native_ops() -> None:
    for op in NATIVE_OPS:
        op.implementation = native_of(op)
