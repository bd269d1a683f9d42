"""Patches to the scheduler's process and the API server, and the private names used there."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from dflash_plugin.engine.compat.config import our_options
from dflash_plugin.engine.compat.patch import Patch, add_fields, set_fields

if TYPE_CHECKING:
    import numpy as np
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.metrics.loggers import StatLoggerManager
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

_ADDS_STATISTICS = "a speculator can add to the statistics, as a KV connector can"
_SENDS_PARENTS = "a speculator can send each draft token's parent"


@cache
def patch_statistics(collector: type, stats: type, make_logger: Callable[..., Any]) -> None:
    from vllm.v1.engine import EngineCoreOutputs

    @Patch(
        "vllm.v1.core.sched.scheduler.Scheduler.update_from_output",
        cause="The worker's counts reach the API server only inside the scheduler's statistics",
        until=_ADDS_STATISTICS,
    ).wrap
    def update(
        original: Callable, scheduler: Scheduler, scheduler_output: Any, model_runner_output: Any
    ) -> dict:
        if not (scheduler.collect_stats and hasattr(model_runner_output, "dflash")):
            return original(scheduler, scheduler_output, model_runner_output)
        ours = collector(scheduler, scheduler_output, model_runner_output)
        by_client = original(scheduler, scheduler_output, model_runner_output)
        for outputs in by_client.values():
            if outputs.scheduler_stats is not None:
                set_fields(outputs, scheduler_stats=ours.add_to(outputs.scheduler_stats))
        return by_client

    @Patch(
        "vllm.v1.metrics.loggers.StatLoggerManager.__init__",
        cause="As a plugin, our logger would turn statistics on for every model, against the "
        "user's flag",
        until=_ADDS_STATISTICS,
    ).wrap
    def init(
        original: Callable,
        manager: StatLoggerManager,
        vllm_config: VllmConfig,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(manager, vllm_config, *args, **kwargs)
        if our_options(vllm_config):
            logs = kwargs.get("enable_default_loggers", True) and kwargs.get("client_count", 1) == 1
            manager.stat_loggers.append(make_logger(vllm_config, manager.engine_indexes, logs))

    Patch(
        "vllm.v1.engine.EngineCoreOutputs.scheduler_stats",
        cause="The API server decodes the statistics by this field's type",
        until=_ADDS_STATISTICS,
    ).annotate(stats | None, on=EngineCoreOutputs)


@cache
def patch_reservation(make_reservation: Callable[[Scheduler], Any]) -> None:
    @Patch(
        "vllm.v1.core.sched.scheduler.Scheduler.update_from_output",
        cause="The scheduler's draft tokens for each batch size are fixed at start-up",
        until="a speculator can tell the scheduler how many draft tokens to reserve",
    ).wrap
    def update(
        original: Callable, scheduler: Scheduler, scheduler_output: Any, model_runner_output: Any
    ) -> dict:
        report = getattr(model_runner_output, "dflash", None)
        if report and report.speculating_loads is not None:
            if not hasattr(scheduler, "dflash_reservation"):
                add_fields(scheduler, dflash_reservation=make_reservation(scheduler))
            scheduler.dflash_reservation.follow(scheduler, report.speculating_loads)
        return original(scheduler, scheduler_output, model_runner_output)


@cache
def patch_history_feed(make_feed: Callable[[bool], Any]) -> None:
    def feed_of(scheduler: Scheduler) -> Any:
        if not hasattr(scheduler, "dflash_feed"):
            options = our_options(scheduler.vllm_config)
            feed = make_feed(options["history_tokens"] > 0) if options else None
            add_fields(scheduler, dflash_feed=feed)
        return scheduler.dflash_feed

    @Patch(
        "vllm.v1.core.sched.scheduler.Scheduler.schedule",
        cause="A worker is told neither a request's cache_salt nor where its answer ended",
        until="NewRequestData has the salt, and a step has each finished request's length",
    ).wrap
    def schedule(original: Callable, scheduler: Scheduler, *args: Any, **kwargs: Any) -> Any:
        step = original(scheduler, *args, **kwargs)
        if feed := feed_of(scheduler):
            feed.add_to(step, scheduler.requests)
        return step

    @Patch(
        "vllm.v1.core.sched.scheduler.Scheduler.reset_prefix_cache",
        cause="A worker is not told that the prefix cache was reset",
        until="the reset reaches the speculator",
    ).wrap
    def reset(original: Callable, scheduler: Scheduler, *args: Any, **kwargs: Any) -> bool:
        if feed := feed_of(scheduler):
            feed.clear()
        return original(scheduler, *args, **kwargs)


@cache
def patch_prompt_chunks(choose_end: Callable[[Scheduler, Request, int, int, int], int]) -> None:
    @Patch(
        "vllm.v1.core.sched.scheduler.Scheduler._mamba_block_aligned_split",
        cause="A hybrid's chunk may end at a token where no prefix hit can end",
        until="the scheduler stops on its own block_size, which all groups' blocks divide",
    ).wrap
    def split(
        original: Callable,
        scheduler: Scheduler,
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        num_hit = (num_new_local_computed_tokens, num_external_computed_tokens)
        count = original(scheduler, request, num_new_tokens, *num_hit)
        if not our_options(scheduler.vllm_config):
            return count
        start = request.num_computed_tokens + sum(num_hit)
        return choose_end(scheduler, request, start, start + count, start + num_new_tokens) - start


@cache
def patch_end_of_turn(has_exact_state: Callable[[Scheduler, Request], bool]) -> None:
    """Remove this when vLLM keeps a resumable request's state exact under speculation."""

    @Patch(
        "vllm.v1.core.sched.scheduler.Scheduler._handle_stopped_request",
        cause="A resumable request's next turn reads on from its recurrent state, which "
        "speculation may have taken past the stop, or left in another block",
        until="vLLM takes a recurrent state back to the last token that it keeps",
    ).wrap
    def handle(original: Callable, scheduler: Scheduler, request: Request) -> bool:
        is_open = request.resumable and request.num_computed_tokens > 0
        if not (is_open and scheduler.has_mamba_layers and our_options(scheduler.vllm_config)):
            return original(scheduler, request)
        if has_exact_state(scheduler, request):
            return original(scheduler, request)
        # As after a preemption: the next turn starts from the prefix cache, or from nothing.
        scheduler._free_request_blocks(request)
        scheduler.encoder_cache_manager.free(request)
        scheduler.reset_preempted_req_ids.add(request.request_id)  # The worker lets go of it too.
        set_fields(request, num_computed_tokens=0, num_output_placeholders=0)
        return original(scheduler, request)


@cache
def patch_cache_groups(regroup: Callable[[dict, list], list]) -> None:
    @Patch(
        "vllm.v1.core.kv_cache_planning.DefaultKVCacheConfigBuilder.get_kv_cache_groups",
        cause="Every group takes as many blocks as the largest has layers",
        until="vLLM counts a sliding draft's layers as it chooses the size of a group",
    ).wrap
    def get_groups(
        original: Callable, builder: object, vllm_config: VllmConfig, layer_configs: dict
    ) -> list:
        groups = original(builder, vllm_config, layer_configs)
        if not our_options(vllm_config).get("one_state"):
            return groups
        return regroup(layer_configs, groups)


def patch_grammar_masks(is_tree: Callable[[list[int]], bool], mask_nodes: Callable) -> None:
    """Only our worker sends a tree."""

    @Patch(
        "vllm.v1.structured_output.StructuredOutputManager.trim_spec_tokens",
        cause="vLLM cuts a request's draft tokens as a chain",
        until=_SENDS_PARENTS,
    ).wrap
    def trim(
        original: Callable,
        manager: StructuredOutputManager,
        request: Request,
        spec_tokens: list[int],
    ) -> list[int]:
        return spec_tokens if is_tree(spec_tokens) else original(manager, request, spec_tokens)

    @Patch(
        "vllm.v1.structured_output.StructuredOutputManager.grammar_bitmask",
        cause="vLLM masks a request's draft tokens as a chain",
        until=_SENDS_PARENTS,
    ).wrap
    def bitmask(
        original: Callable,
        manager: StructuredOutputManager,
        requests: dict[str, Request],
        structured_output_request_ids: list[str],
        scheduled_spec_decode_tokens: dict[str, list[int]],
    ) -> np.ndarray | None:
        req_ids, drafts = structured_output_request_ids, scheduled_spec_decode_tokens
        chains = {r: drafts[r] for r in req_ids if r in drafts and not is_tree(drafts[r])}
        masks = original(manager, requests, req_ids, chains)
        for index, req_id in enumerate(req_ids):
            if req_id in drafts and req_id not in chains:
                root = index * len(masks) // len(req_ids)
                mask_nodes(manager, requests[req_id], drafts[req_id], masks, root)
        return masks


def after_reasoning(
    manager: StructuredOutputManager, request: Request, drafts: list[int]
) -> list[int] | None:
    """The drafts that the grammar must accept, or None if the model is reasoning after them all.

    Remove this when `patch_grammar_masks` goes.
    """
    bounds = manager._get_constraint_bounds(request, drafts)
    return drafts[bounds.grammar_start :] if bounds.constraint_start <= len(drafts) else None


def fill_mask(
    manager: StructuredOutputManager, request: Request, row: int, is_reasoning: bool
) -> None:
    """For the grammar as it stands. Remove this when `patch_grammar_masks` goes."""
    forbidden = manager._masked_reasoning_ends(request) if is_reasoning else ()
    grammar = request.structured_output_request.grammar
    manager._fill_bitmasks([(grammar, row, not is_reasoning, forbidden)])
