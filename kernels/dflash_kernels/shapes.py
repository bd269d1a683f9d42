"""The sizes that published targets and their drafts give the kernels."""

from dataclasses import replace
from typing import NamedTuple

from dflash_kernels.checks import GDN_OPS, tree_attention
from dflash_kernels.examples import Shape
from dflash_kernels.op import Op

_HYBRID = Shape(head_size=256, vocabulary=248320, kv_block_size=32)
_RECURRENT = Shape(kv_heads=16, head_size=128, kv_block_size=1056)


class TargetShapes(NamedTuple):
    attention: Shape  # Also for every kernel that is not a layer's.
    recurrent: Shape | None = None

    def shape_for(self, op: Op) -> Shape | None:
        """None if the target does not run that kernel."""
        if op in GDN_OPS:
            return self.recurrent
        return None if op is tree_attention and self.attention.mla_heads else self.attention


TARGETS = {
    "qwen3-8b": TargetShapes(Shape()),
    "qwen3.6-35b-a3b": TargetShapes(
        replace(_HYBRID, layers=10, kv_heads=2, group=8, hidden=2048, draft_layers=8),
        replace(_RECURRENT, layers=30, group=2),
    ),
    "qwen3.8-27b": TargetShapes(
        replace(_HYBRID, layers=16, kv_heads=4, group=6, hidden=5120, depth=7),
        replace(_RECURRENT, layers=48, group=3),
    ),
    # On one of eight ranks.
    "kimi-k2.5": TargetShapes(
        Shape(layers=61, mla_heads=8, kv_heads=1, hidden=7168, vocabulary=163840, kv_block_size=64)
    ),
}
