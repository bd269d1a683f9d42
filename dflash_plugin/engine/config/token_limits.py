"""How many draft tokens the scheduler reserves for a request: one for each node."""

from vllm.config import VllmConfig

from dflash_plugin.engine.config.cudagraph_sizes import MOST_ROWS
from dflash_plugin.engine.config.resolved import deployment_of
from dflash_plugin.engine.log import logger
from dflash_plugin.options.presets import count_wanted_spec_tokens
from dflash_plugin.options.schema import Options, check_n_min
from dflash_plugin.options.support import Deployment


def count_recorded_rows(config: VllmConfig) -> int:
    """With one recurrent state, the most rows that a step verifies. Every request has its root."""
    num_reqs = config.scheduler_config.max_num_seqs
    wanted = num_reqs * (config.num_speculative_tokens + 1)
    limit = max(MOST_ROWS, num_reqs)
    return min(wanted, limit, config.scheduler_config.max_num_batched_tokens)


def _find_limits(config: VllmConfig, options: Options, deployment: Deployment) -> dict[str, int]:
    """The most draft tokens that each of the engine's settings leaves room for."""
    target = config.speculative_config.target_model_config
    num_tokens = config.scheduler_config.max_num_batched_tokens
    num_reqs = config.scheduler_config.max_num_seqs
    # vLLM warms up on a prompt that is a row longer than a tree and its root.
    limits = {
        f"--max-num-batched-tokens is {num_tokens}": num_tokens - 2,
        f"--max-model-len is {target.max_model_len}": target.max_model_len - 2,
    }
    if options.one_state:
        rows = deployment.max_one_state_rows
        limits[f"a recurrent layer verifies up to {rows} rows"] = rows - 1
    constraint = f"--max-num-seqs {num_reqs} trees must fit --max-num-batched-tokens {num_tokens}"
    if config.lora_config is not None:
        limits[f"with LoRA, {constraint}"] = num_tokens // num_reqs - 1
    if options.budget == "auto" and deployment.needs_dp_sync:
        limits[f"with data-parallel experts, {constraint}"] = num_tokens // num_reqs - 1
    return limits


def count_spec_tokens(config: VllmConfig, options: Options) -> int:
    """As many as the options want and the engine has room for.

    Those up to the user's own `num_speculative_tokens` are for vLLM to refuse.
    """
    deployment = deployment_of(config.speculative_config)
    wanted = count_wanted_spec_tokens(options, deployment)
    cause, limit = min(_find_limits(config, options, deployment).items(), key=lambda x: x[1])
    count = min(wanted, max(limit, options.depth))
    if count < wanted:
        logger.warning_once(
            f"dflash-plugin verifies up to {count} nodes for a request, not {wanted}: {cause}."
        )
    check_n_min(options.n_min, count if options.lookup else min(count, options.depth))
    return count
