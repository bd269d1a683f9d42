"""What a deployment will get from the plugin, and its cost in memory, from the configs alone."""

from collections.abc import Iterator

from dflash_plugin.checkpoint import memory
from dflash_plugin.checkpoint.errors import UnstatedSizes
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.geometry import Geometry
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.target import TargetSpec, fit_to_target
from dflash_plugin.cli.pair_findings import planned_target
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.cli.wrapped_findings import read_draft_config
from dflash_plugin.options.history import count_history_bytes
from dflash_plugin.options.presets import (
    count_wanted_spec_tokens,
    fit_to_sample_methods,
    resolve_with_draft,
    resolve_without_draft,
)
from dflash_plugin.options.schema import LOOKUP_DEPTH, Options, check_options
from dflash_plugin.options.support import Deployment, reason_for_chains
from dflash_plugin.options.wrapped import expected_offer, reason_for_vllm_alone, resolve_wrapped

_FULL = """Add --speculative-config '{"speculator_options": {"preset": "full"}}' for trees."""
_ADD_KEY = 'Add "speculator_options": {"preset": "full"} to the config.'
_PIPELINED_FAMILIES = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v4", "kimi_k2", "kimi_linear"),
    *("qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma4_text", "gpt_oss", "llama", "mistral"),
)


def _read_deployment(
    serve_args: ServeArgs, vocab_size: int, on_gpu: bool
) -> tuple[TargetSpec, Geometry, Deployment] | None:
    """None for a target whose config has other names for its sizes."""
    try:
        target = planned_target(serve_args, vocab_size)
    except UnstatedSizes:
        return None
    if (geometry := target.geometry) is None:
        return None
    deployment = Deployment(
        on_gpu=on_gpu,
        config=target.config,
        has_experts=geometry.has_experts,
        is_mla=geometry.mla_head_size is not None,
        is_recurrent=geometry.is_recurrent,
        is_two_sided=target.is_two_sided,
        dp_size=serve_args.dp_size,
        pp_size=serve_args.pp_size,
    )
    return target, geometry, deployment


def forecast_wrapped(serve_args: ServeArgs, on_gpu: bool) -> list[Finding]:
    if not serve_args.has_key:
        message = "Without speculator_options, vLLM serves it with no help from the plugin."
        return [Finding("warning", "method", message, _ADD_KEY)]
    if (found := _read_deployment(serve_args, 1, on_gpu)) is None:
        return _history(serve_args)
    target, geometry, deployment = found
    draft = read_draft_config(serve_args.speculative) if serve_args.draft else target.config
    settings = serve_args.speculative | {
        "method": serve_args.method,
        "num_speculative_tokens": serve_args.depth or draft.get("block_size") or 1,
        "speculator_options": check_options(serve_args.speculative["speculator_options"]),
    }
    offer = expected_offer(settings, str(draft.get("architectures")))
    if reason := reason_for_vllm_alone(settings, offer, deployment) or serve_args.fallback_reason:
        message = f"vLLM will serve it with no help from the plugin, because {reason}."
        return [Finding("warning", "method", message)]
    try:
        options = resolve_wrapped(settings, deployment)
    except ValueError as error:
        return [Finding("error", "options", str(error))]
    states = _state_memory(serve_args, target, geometry, deployment, options)
    return [_verification(serve_args, deployment, options), *states, *_history(serve_args)]


def forecast(serve_args: ServeArgs, draft: DraftSpec | None, on_gpu: bool) -> list[Finding]:
    """For a draft on the plugin's own DFlash model, or for lookup alone."""
    if (found := _read_deployment(serve_args, draft.vocab_size if draft else 1, on_gpu)) is None:
        return _history(serve_args)
    target, geometry, deployment = found
    options = _resolve(serve_args, draft, deployment)
    findings = [_verification(serve_args, deployment, options)]
    if draft:
        draft = fit_to_target(draft, target).with_window(options.draft_window)
        findings += _pipeline(serve_args, target)
        findings.append(_draft_memory(serve_args, draft, target, geometry))
    findings += _state_memory(serve_args, target, geometry, deployment, options)
    return findings + _history(serve_args)


def _resolve(serve_args: ServeArgs, draft: DraftSpec | None, deployment: Deployment) -> Options:
    given = check_options(serve_args.speculative.get("speculator_options"))
    if draft is None:
        return resolve_without_draft(given, serve_args.depth or LOOKUP_DEPTH, deployment)
    options = resolve_with_draft(given, serve_args.depth or draft.trained_depth, deployment)
    key = given if serve_args.has_key else None
    return fit_to_sample_methods(options, key, serve_args.sample_methods, deployment)


def _verification(serve_args: ServeArgs, deployment: Deployment, options: Options) -> Finding:
    reason, fix = reason_for_chains(deployment, serve_args.cache_dtype or "auto"), ""
    if serve_args.pp_size > 1:
        reason = "pipeline parallelism is on"
    elif serve_args.sample_methods.need_vllm_sampler(options):
        reason = "the sample methods need vLLM's sampler"
    if reason is None and not options.tree_nodes:
        reason = "the options ask for no trees"
        fix = "" if serve_args.speculative.get("speculator_options") else _FULL
    elif reason is None and deployment.is_recurrent and not options.one_state:
        reason = "one_state is off"
    num_spec_tokens = count_wanted_spec_tokens(options, deployment)
    shape = f"trees of up to {num_spec_tokens} nodes"
    if reason:
        shape = f"chains of up to {num_spec_tokens} tokens, because {reason}"
    message = (
        f"On {'a GPU' if deployment.on_gpu else 'the CPU'} it verifies {shape}. "
        f"Lookup is {'on' if options.lookup else 'off'}, and the budget is {options.budget}."
    )
    return Finding("ok", "verifies", message, fix)


def _pipeline(serve_args: ServeArgs, target: TargetSpec) -> Iterator[Finding]:
    if serve_args.pp_size > 1 and target.family not in _PIPELINED_FAMILIES:
        message = f"We do not know that {target.family} passes hidden states down a pipeline."
        fix = "If vLLM refuses the draft, serve with lookup alone, which needs none."
        yield Finding("warning", "pipeline", message, fix)


def _size(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1024:.1f} KiB"


def _history(serve_args: ServeArgs) -> list[Finding]:
    tokens = check_options(serve_args.speculative.get("speculator_options")).get("history_tokens")
    if not tokens:
        return []
    message = (
        f"It keeps {tokens} tokens of finished answers, in {_size(count_history_bytes(tokens))} on "
        "each rank. Requests with the same cache_salt and LoRA adapter share them."
    )
    return [Finding("ok", "history", message)]


def _draft_memory(
    serve_args: ServeArgs, draft: DraftSpec, target: TargetSpec, geometry: Geometry
) -> Finding:
    ranks = serve_args.tp_size
    cache_dtype = (
        target.dtype if serve_args.cache_dtype in (None, "auto") else serve_args.cache_dtype
    )
    own_dtype = target.dtype if geometry.is_sparse else cache_dtype  # That format is not for it.
    own = memory.draft_cache_cost(
        draft, ranks, serve_args.speculative.get("kv_cache_dtype") or own_dtype
    )
    caches = []
    if own.per_token:
        theirs = (
            memory.target_cache_cost(geometry, ranks, cache_dtype).per_token // serve_args.pp_size
        )
        caches.append(f"{_size(own.per_token)} for each token (the target's: {_size(theirs)})")
    if own.per_request:
        caches.append(f"up to {_size(own.per_request)} for each request")
    weights = _size(memory.count_weight_bytes(draft, ranks, target.dtype))
    message = (
        f"On each {'last pipeline ' if serve_args.pp_size > 1 else ''}rank, the draft's weights "
        f"take {'under ' if draft.quantization else ''}{weights}, and its cache "
        f"{' and '.join(caches)}."
    )
    return Finding("ok", "draft_memory", message)


def _state_memory(
    serve_args: ServeArgs,
    target: TargetSpec,
    geometry: Geometry,
    deployment: Deployment,
    options: Options,
) -> Iterator[Finding]:
    if (layers := geometry.recurrence) is None:
        return
    ranks = serve_args.tp_size * serve_args.pp_size
    num_spec_tokens = 0 if options.one_state else count_wanted_spec_tokens(options, deployment)
    held = _size(memory.count_state_bytes(layers, ranks, target.dtype, num_spec_tokens))
    states = f"{1 + num_spec_tokens} recurrent states" if num_spec_tokens else "one recurrent state"
    fix = ""
    if num_spec_tokens and deployment.max_one_state_rows and serve_args.pp_size == 1:
        one = _size(memory.count_state_bytes(layers, ranks, target.dtype, 0))
        fix = f'With "one_state": true, or "preset": "full", it holds one, of {one}.'
    yield Finding("ok", "state_memory", f"A request holds {states}: {held} on each rank.", fix)
