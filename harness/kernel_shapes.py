"""Real sizes for the kernels, beside `Shape`'s own defaults. It needs only torch and triton."""

from dflash_kernels.examples import Shape

QWEN3_6_35B = Shape(layers=30, kv_heads=16, group=2, head_size=128, kv_block_size=1056)
