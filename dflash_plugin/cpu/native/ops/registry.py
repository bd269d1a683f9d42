"""The native version of each kernel in `dflash_kernels`."""

from dflash_kernels import checks
from dflash_kernels.op import HostOp, Implementation, Op
from dflash_plugin.cpu.native import attention, truncation
from dflash_plugin.cpu.native.ops import dflash2, gdn, kv_cache, merge_tree
from dflash_plugin.cpu.native.ops.loops import CompiledLoops

COMPILED_LOOPS: dict[Op, CompiledLoops] = {
    op: CompiledLoops(op.loops) for op in checks.ALL_OPS if isinstance(op, HostOp)
}
# The others read bfloat16 or fp8, or need SIMD. `PackedShortlist` replaces `shortlist_logits`.
NATIVE_OPS: dict[Op, Implementation] = {
    checks.tree_attention: attention.tree_attention,
    checks.merge_tree: merge_tree.merge_tree,
    checks.move_path: kv_cache.move_path,
    checks.store_context: kv_cache.store_context,
    checks.rank_logits: truncation.rank_logits,
    checks.block_conv: dflash2.block_conv,
    checks.lattice: dflash2.lattice,
    checks.tree_conv: gdn.tree_conv,
    checks.tree_delta: gdn.tree_delta,
    checks.commit_states: gdn.commit_states,
    **COMPILED_LOOPS,
}


def use_native_ops() -> None:
    for op, native in NATIVE_OPS.items():
        op.implementation = native
