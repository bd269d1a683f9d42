"""What every speculative config of ours does, with a draft or without."""

from dataclasses import asdict, replace

from typing_extensions import override
from vllm.config import ParallelConfig, SpeculativeConfig, VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform

from dflash_plugin.engine.compat.chat import patch_predictions
from dflash_plugin.engine.compat.connectors import patch_connectors
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.compat.scheduler import (
    patch_cache_groups,
    patch_end_of_turn,
    patch_history_feed,
    patch_prompt_chunks,
    patch_reservation,
    patch_statistics,
)
from dflash_plugin.engine.config import batch_schedule, cudagraph_sizes, token_limits
from dflash_plugin.engine.config.fallback import reason_for_vllm_layers
from dflash_plugin.engine.config.resolved import (
    GPU_WORKER,
    can_use_our_worker,
    connectors_of,
    deployment_of,
    is_gpu_path,
    is_recurrent,
    options_of,
    uses_monokernel,
)
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.scheduler import hybrid_cache, turns
from dflash_plugin.engine.scheduler.history import HistoryFeed
from dflash_plugin.engine.scheduler.metrics import Metrics, warn_if_unreported
from dflash_plugin.engine.scheduler.prediction import read_prediction
from dflash_plugin.engine.scheduler.reservation import Reservation
from dflash_plugin.engine.scheduler.stats import DFlashSchedulerStats, StatsCollector
from dflash_plugin.options.presets import count_wanted_spec_tokens, only_prefills
from dflash_plugin.options.schema import Options, is_resolved

_MOST_TOKENS_ON_DEVICE = 64 << 20  # 256 MiB, which the KV cache loses.


class SpecConfigHooks:
    """What depends on the engine's limits. `patch_engine_configuration` calls its methods."""

    spec_config: SpeculativeConfig

    @property
    @override
    def prefer_dense_token_history(self) -> bool:  # type: ignore[misc]
        """Lookup scans the requests' tokens, which vLLM otherwise maps from host memory.

        It has room for every request at full length, so it moves only if that is little.
        """
        config = get_current_vllm_config()
        tokens = config.scheduler_config.max_num_seqs * config.model_config.max_model_len
        return options_of(self.spec_config).lookup and tokens <= _MOST_TOKENS_ON_DEVICE

    def reserve_spec_tokens(self, config: VllmConfig) -> None:
        """Raises `num_speculative_tokens` to the number of nodes, now that the limits are known."""
        spec = self.spec_config
        options = options_of(spec)
        if spec.model and config.watermark_config is not None:
            options = options.plain()  # vLLM's sampler verifies.
        if options.shared_noise:  # The noise's own scale is learnt.
            _drop_temperature_scale(spec)
        if uses_monokernel(config):
            options = _fit_to_monokernel(options)
        if options.one_state and (reason := reason_for_vllm_layers(config)):
            logger.info_once(f"dflash-plugin turns one_state off, because {reason}.")
            options = replace(options, one_state=False)
        if config.cache_config.use_replayssm:
            _choose_state_scheme(config, options)
        set_fields(spec, num_speculative_tokens=token_limits.count_spec_tokens(config, options))
        if options.tree_nodes and (options.one_state or not is_recurrent(config.model_config)):
            options = replace(options, tree_nodes=spec.num_speculative_tokens)
        set_fields(spec, speculator_options=asdict(options))
        # The scheduler's process comes here too, as it starts.
        patch_statistics(StatsCollector, DFlashSchedulerStats, Metrics)
        warn_if_unreported()
        patch_history_feed(HistoryFeed)
        patch_reservation(Reservation)
        patch_predictions(read_prediction)
        patch_connectors(connectors_of(config))
        _keep_draft_in_sleep(config)
        if config.model_config.is_hybrid:
            patch_prompt_chunks(hybrid_cache.stop_at_common_block)
            patch_cache_groups(hybrid_cache.split_groups)
        if is_recurrent(config.model_config):
            patch_end_of_turn(turns.has_exact_state)

    def extend_decode_graphs(self, config: VllmConfig) -> None:
        """vLLM's graphs end at a number of rows, so with large trees they hold fewer requests."""
        compilation, options = config.compilation_config, options_of(self.spec_config)
        chosen_sizes = (
            compilation.cudagraph_capture_sizes,
            compilation.max_cudagraph_capture_size,
            compilation.decode_cudagraph_capture_request_sizes,
            compilation.max_decode_cudagraph_capture_requests,
        )
        defaults = current_platform.get_cudagraph_capture_defaults(config)
        counts_requests = defaults.max_decode_requests is not None
        if counts_requests or any(x is not None for x in chosen_sizes):
            return
        if is_gpu_path() and options.cuts_proposals:
            set_fields(
                compilation, max_decode_cudagraph_capture_requests=cudagraph_sizes.MOST_REQUESTS
            )
        elif self.spec_config.num_speculative_tokens > options.depth:
            max_num_reqs = defaults.legacy_max_tokens // (options.depth + 1)
            set_fields(compilation, max_decode_cudagraph_capture_requests=max_num_reqs)

    def add_graph_query_lens(
        self, config: VllmConfig, query_lens: dict[int, int], longest: int
    ) -> dict[int, int]:
        """Both map the rows of each request in a graph to the most requests that it has.

        A draft model's graphs have a row more than the target's, and so has their `longest`.
        """
        options, nodes = options_of(self.spec_config), self.spec_config.num_speculative_tokens
        if not (is_gpu_path() and options.cuts_proposals):
            return query_lens
        max_num_reqs = config.scheduler_config.max_num_seqs
        max_reqs = {
            draft_len + longest - nodes: min(
                cudagraph_sizes.max_num_reqs_for(draft_len), max_num_reqs
            )
            for draft_len in cudagraph_sizes.draft_lens_of(options, nodes)
        }
        if options.budget == "auto":
            return max_reqs
        return max_reqs | query_lens


def adopt_options(spec: SpeculativeConfig, options: Options, sets_schedule: bool) -> None:
    """Records them, and chooses the worker and the draft tokens that a batch reserves."""
    deployment = deployment_of(spec)
    if only_prefills(vars(spec)):
        options = options.plain()
    nodes = count_wanted_spec_tokens(options, deployment)
    if not is_resolved(spec.speculator_options or {}):  # `reserve_spec_tokens` may raise it.
        set_fields(spec, num_speculative_tokens=min(nodes, options.depth))
    set_fields(spec, speculator_options=asdict(options))
    if spec.draft_sample_method == "greedy":
        _drop_temperature_scale(spec)
    if deployment.pp_size > 1 and options.lookup:
        logger.info_once(
            "dflash-plugin verifies chains on a fixed budget, because pipeline parallelism is on."
        )
    if is_gpu_path():
        set_fields(spec, enable_adaptive_verification=False)  # Our budget takes its place.
        _choose_worker(spec.target_parallel_config, options)
    if options.budget == "auto":
        batch_schedule.schedule_auto_budget(spec, nodes, on_gpu=is_gpu_path())
    elif is_gpu_path() and sets_schedule:
        batch_schedule.schedule_fixed_budget(spec, nodes, options.depth)


def _keep_draft_in_sleep(config: VllmConfig) -> None:
    """Level 2 discards the weights, and a trainer sends only the target's again."""
    target = config.model_config
    if target.enable_sleep_mode and "draft.*" not in target.sleep_preserve_parameter_names:
        kept = [*target.sleep_preserve_parameter_names, "draft.*"]
        set_fields(target, sleep_preserve_parameter_names=kept)


def _drop_temperature_scale(spec: SpeculativeConfig) -> None:
    """It would hide a request's own temperature from calibration."""
    if getattr(spec, "draft_temperature_scale", None) is not None:
        set_fields(spec, draft_temperature_scale=None)


def _fit_to_monokernel(options: Options) -> Options:
    fitted = replace(options, tree_nodes=0, one_state=False, budget="fixed", p_min=0.0, n_min=0)
    if fitted != options:
        logger.info_once(
            "dflash-plugin verifies chains on a fixed budget, because --monokernel's kernels take "
            "only one number of rows."
        )
    return fitted


def _choose_state_scheme(config: VllmConfig, options: Options) -> None:
    """ReplaySSM also keeps one recurrent state, but verifies only short chains."""
    if not options.one_state:
        logger.info_once("dflash-plugin leaves the recurrent state to --use-replayssm.")
        return
    set_fields(config.cache_config, use_replayssm=False)
    logger.warning_once(
        "dflash-plugin turns --use-replayssm off, because one_state keeps the recurrent state. "
        'For ReplaySSM, which verifies no trees, set "one_state": false in speculator_options.'
    )


def _choose_worker(parallel: ParallelConfig, options: Options) -> None:
    if can_use_our_worker(parallel):
        set_fields(parallel, worker_cls=GPU_WORKER)
    elif options.builds_trees or options.one_state:
        raise ValueError(
            f"These speculator_options need the plugin's worker, but worker_cls is "
            f"{parallel.worker_cls!r} and the executor {parallel.distributed_executor_backend!r}. "
            "Drop that setting, or the options."
        )
    else:
        logger.info("dflash-plugin keeps your worker, so vLLM's sampler verifies plain chains.")
