"""What `preset` turns on in a deployment, and how many rows a crowded batch gets."""

from dataclasses import replace

from vllm.config import ModelConfig, SpeculativeConfig

from dflash_plugin.drafting.options import FULL, Options
from dflash_plugin.engine.slots import runs_in_lockstep

_CPU_CROWD_ROWS = 512  # The most that a batch reserves, down to one node for each request.
_GPU_FREE_ROWS = 256  # Up to about here, a dense model's step waits for its weights.


def full_on_gpu(target: ModelConfig, depth: int) -> Options:
    """The budget is `fixed`: `auto` prices a lone request's rows as so many long requests.

    So rows beyond a chain's are given only where they are nearly free, and can form a tree. On a
    mixture of experts, each further row reads more of them.
    """
    has_free_rows = not (target.is_moe or target.use_mla)
    nodes = max(FULL.tree_nodes, depth) if has_free_rows else depth
    return replace(FULL, tree_nodes=nodes, budget="fixed")


def narrow_in_gpu_crowds(spec: SpeculativeConfig, nodes: int, depth: int) -> None:
    """Once rows cost compute, a tree gets as many as the chain that it replaces."""
    if spec.num_speculative_tokens_per_batch_size is None and nodes > depth:
        few = _GPU_FREE_ROWS // (nodes + 1)
        # The last range also holds for all larger batches.
        spec.num_speculative_tokens_per_batch_size = [(1, few, nodes), (few + 1, few + 1, depth)]


def reserve_less_in_cpu_crowds(spec: SpeculativeConfig, nodes: int) -> None:
    """Slots count against max_num_batched_tokens even if they are cut, and keep requests out."""
    is_lockstep = runs_in_lockstep(spec.target_model_config, spec.target_parallel_config)
    if spec.num_speculative_tokens_per_batch_size is None and not is_lockstep:
        sizes = [1 << power for power in range(_CPU_CROWD_ROWS.bit_length() - 1)]
        spec.num_speculative_tokens_per_batch_size = [
            (size // 2 + 1, size, min(_CPU_CROWD_ROWS // size - 1, nodes)) for size in sizes
        ]
