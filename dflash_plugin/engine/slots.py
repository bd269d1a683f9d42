"""How many draft tokens the scheduler reserves for a request: one slot for each node."""

from vllm.config import ModelConfig, ParallelConfig, VllmConfig

from dflash_kernels.recurrent import MAX_ROWS
from dflash_plugin.drafting.options import FULL, Options, check_n_min
from dflash_plugin.engine.budget.ladder import MOST_ROWS
from dflash_plugin.engine.log import logger

# Their recurrent layers are all Gated DeltaNet. Slots are counted before any layer exists.
_ONE_STATE_FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


def is_recurrent(target: ModelConfig) -> bool:
    return bool(target.is_hybrid or target.is_attention_free or target.has_inner_state)


def can_keep_one_state(target: ModelConfig, depth: int) -> bool:
    return target.hf_text_config.model_type in _ONE_STATE_FAMILIES and depth < MAX_ROWS


def count_recorded_rows(config: VllmConfig) -> int:
    """With one recurrent state, the most rows that a step verifies. Every request has its root."""
    num_reqs = config.scheduler_config.max_num_seqs
    wanted = num_reqs * (config.num_speculative_tokens + 1)
    limit = max(MOST_ROWS, num_reqs)
    return min(wanted, limit, config.scheduler_config.max_num_batched_tokens)


def runs_in_lockstep(target: ModelConfig, parallel: ParallelConfig) -> bool:
    """Such ranks share their experts, and vLLM gives them no schedule by batch size."""
    return parallel.data_parallel_size > 1 and target.is_moe


def count_wanted(target: ModelConfig, options: Options) -> int:
    if is_recurrent(target) and not options.one_state:  # Each slot would hold a whole state.
        return min(options.tree_nodes or options.depth, options.depth)
    if not options.tree_nodes and options.lookup and options.budget == "auto":
        return max(options.depth, FULL.tree_nodes)  # Unused rows cost nothing.
    return options.tree_nodes or options.depth


def _find_limits(config: VllmConfig, options: Options) -> dict[str, int]:
    """The most slots that each of the engine's settings leaves room for."""
    target = config.speculative_config.target_model_config
    num_tokens = config.scheduler_config.max_num_batched_tokens
    num_reqs = config.scheduler_config.max_num_seqs
    # vLLM warms up on a prompt that is a row longer than a tree and its root.
    limits = {
        f"--max-num-batched-tokens is {num_tokens}": num_tokens - 2,
        f"--max-model-len is {target.max_model_len}": target.max_model_len - 2,
    }
    if options.one_state:
        limits[f"a recurrent layer verifies up to {MAX_ROWS} rows"] = MAX_ROWS - 1
    crowd = f"--max-num-seqs {num_reqs} trees must fit --max-num-batched-tokens {num_tokens}"
    if config.lora_config is not None:
        limits[f"with LoRA, {crowd}"] = num_tokens // num_reqs - 1
    if options.budget == "auto" and runs_in_lockstep(target, config.parallel_config):
        limits[f"with data-parallel experts, {crowd}"] = num_tokens // num_reqs - 1
    return limits


def count_slots(config: VllmConfig, options: Options) -> int:
    """As many as the options want and the engine has room for.

    Slots up to the user's own `num_speculative_tokens` are for vLLM to refuse.
    """
    slots = wanted = count_wanted(config.speculative_config.target_model_config, options)
    cause, limit = min(_find_limits(config, options).items(), key=lambda entry: entry[1])
    if wanted > max(limit, options.depth):
        slots = max(limit, options.depth)
        logger.warning_once(
            f"dflash-plugin verifies up to {slots} nodes for a request, not {wanted}: {cause}."
        )
    check_n_min(options.n_min, slots if options.lookup else min(slots, options.depth))
    return slots
