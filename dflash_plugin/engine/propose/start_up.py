"""What a worker checks and says as it starts."""

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_dp_group, get_tp_group
from vllm.v1.kv_cache_interface import KVCacheConfig

from dflash_kernels import checks
from dflash_kernels.op import Op
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.engine.compat.kv_cache import FP8_CACHES
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.propose.dflash.model import DFlashDraft
from dflash_plugin.options.schema import Options


def check_kernels(
    config: VllmConfig, draft: DraftSpec | None, options: Options, device: torch.device
) -> None:
    ops: tuple[Op, ...] = checks.CHAIN_OPS if draft else (checks.walk_tree,)
    if draft and draft.dflash2:
        ops += checks.DFLASH2_OPS
    if options != options.plain():
        ops += checks.TREE_OPS
    elif options.one_state:
        ops += (checks.lay_out_tree,)
    if options.one_state:
        ops += checks.GDN_OPS
    if options.tree_nodes:
        ops += checks.PATH_OPS
    if options.tree_nodes and config.model_config.use_mla:
        ops += (checks.merge_mla,)
    dtype = config.speculative_config.draft_model_config.dtype
    is_fp8 = config.cache_config.cache_dtype in FP8_CACHES
    faults = checks.replace_faulty(ops, dtype, device, is_fp8)
    for op, fault in faults.items():
        logger.warning(
            "dflash-plugin: kernel %s failed its check on this device (%s). Its PyTorch reference "
            "runs instead, without CUDA graphs, which is much slower. Please report this.",
            op,
            fault,
        )
    if on_any_rank(bool(faults)):
        set_fields(config.compilation_config, cudagraph_mode=CUDAGraphMode.NONE)


def on_any_rank(holds: bool, with_data_ranks: bool = False) -> bool:
    """Tensor-parallel ranks must all make the same choice."""
    count = torch.tensor([int(holds)], device="cpu")
    torch.distributed.all_reduce(count, group=get_tp_group().cpu_group)
    if with_data_ranks:
        torch.distributed.all_reduce(count, group=get_dp_group().cpu_group)
    return bool(count)


def _kv_cost(draft: DFlashDraft, cache_config: KVCacheConfig) -> str:
    """What the draft's layers hold for a request."""
    windows = {a.attn.layer_name: a.attn.sliding_window for a in draft.attentions}
    per_token = {
        name: spec.page_size_bytes / spec.block_size
        for group in cache_config.kv_cache_groups
        for name, spec in group.kv_cache_specs.items()
        if hasattr(spec, "num_kv_heads")
    }
    target = sum(size for name, size in per_token.items() if name not in windows)
    growing = sum(per_token[name] for name, window in windows.items() if not window)
    bounded = sum(per_token[name] * window for name, window in windows.items() if window)
    parts = []
    if growing:
        parts.append(f"{growing / 1024:.1f} KiB per token (+{growing / max(target, 1):.0%})")
    if bounded:
        parts.append(f"up to {bounded / 2**20:.2f} MiB per request")
    return " and ".join(parts)


def _describe(options: Options, nodes: int) -> str:
    return (
        f"up to {nodes} verified, tree_nodes={options.tree_nodes}, "
        f"lookup={str(options.lookup).lower()}, budget={options.budget}, "
        f"p_min={options.p_min}, n_min={options.n_min}"
    )


def announce(draft: DFlashDraft, options: Options, nodes: int, cache_config: KVCacheConfig) -> None:
    say_once_per_engine(
        f"dflash-plugin active: {'DFlash2' if draft.spec.dflash2 else 'DFlash'}, "
        f"{options.depth} draft tokens, {_describe(options, nodes)}, "
        f"block_layout={options.block_layout}, draft_window={options.draft_window or 'none'}, "
        f"draft_head={options.draft_head}; the draft's KV takes {_kv_cost(draft, cache_config)}"
    )


def announce_lookup(options: Options, nodes: int) -> None:
    say_once_per_engine(f"dflash-plugin active: no draft, {_describe(options, nodes)}")


def say_once_per_engine(message: str) -> None:
    """By default vLLM lets only a node's first rank speak, and in a pipeline that has no draft."""
    if get_tp_group().rank_in_group == 0:
        logger.info_once(message, scope="process")


def warn_once_per_engine(message: str) -> None:
    if get_tp_group().rank_in_group == 0:
        logger.warning_once(message, scope="process")
