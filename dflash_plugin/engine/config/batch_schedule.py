"""Sets `num_speculative_tokens_per_batch_size`: fewer draft tokens in a larger batch."""

from vllm.config import SpeculativeConfig

from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.config import cudagraph_sizes
from dflash_plugin.engine.config.resolved import deployment_of

_CPU_MAX_ROWS = 512  # The most that a batch reserves, down to one node for each request.
GPU_FREE_ROWS = 256  # Up to about here, a dense model's step waits for its weights.


def schedule_fixed_budget(spec: SpeculativeConfig, nodes: int, depth: int) -> None:
    """Once rows cost compute, a tree gets as many as the chain that it replaces."""
    if spec.num_speculative_tokens_per_batch_size is None and nodes > depth:
        few = GPU_FREE_ROWS // (nodes + 1)
        # The last range also holds for all larger batches.
        schedule = [(1, few, nodes), (few + 1, few + 1, depth)]
        set_fields(spec, num_speculative_tokens_per_batch_size=schedule)


def schedule_auto_budget(spec: SpeculativeConfig, nodes: int, on_gpu: bool) -> None:
    """Draft tokens count against max_num_batched_tokens even if they are cut."""
    needs_dp_sync = deployment_of(spec).needs_dp_sync
    if spec.num_speculative_tokens_per_batch_size is None and not needs_dp_sync:
        rows = cudagraph_sizes.MOST_ROWS if on_gpu else _CPU_MAX_ROWS
        sizes = [1 << power for power in range(rows.bit_length() - 1)]
        schedule = [(size // 2 + 1, size, min(rows // size - 1, nodes)) for size in sizes]
        set_fields(spec, num_speculative_tokens_per_batch_size=schedule)
