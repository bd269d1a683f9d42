"""Holds the kernels that this engine will run to their references, on its own GPU."""

import torch
from vllm.config import CUDAGraphMode, VllmConfig

from dflash_kernels import checks
from dflash_kernels.op import Op
from dflash_plugin.engine.compat.kv_cache import FP8_CACHES
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.config.resolved import deployment_of
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.ranks import on_any_rank
from dflash_plugin.options.schema import Options


def check_kernels(
    config: VllmConfig, draft_ops: tuple[Op, ...], options: Options, device: torch.device
) -> None:
    ops = [*draft_ops, checks.walk_tree]
    if options != options.plain():
        ops += checks.TREE_OPS
    if options.history_tokens:
        ops += checks.HISTORY_OPS
    if options.shared_noise:
        ops += checks.NOISE_OPS
    if options.tree_nodes:
        ops += checks.PATH_OPS
    for kind in deployment_of(config.speculative_config).layer_kinds:
        if options.tree_nodes or (options.one_state and kind.max_one_state_rows):
            ops += [checks.lay_out_tree, *(getattr(checks, name) for name in kind.kernels)]
    dtype = config.speculative_config.draft_model_config.dtype
    is_fp8 = config.cache_config.cache_dtype in FP8_CACHES
    faults = checks.replace_faulty(tuple(dict.fromkeys(ops)), dtype, device, is_fp8)
    for op, fault in faults.items():
        logger.warning(
            "dflash-plugin: kernel %s failed its check on this device (%s). Its reference "
            "runs instead, without CUDA graphs, which is much slower.",
            op,
            fault,
        )
    if on_any_rank(bool(faults)):
        set_fields(config.compilation_config, cudagraph_mode=CUDAGraphMode.NONE)
