"""What a deployment will get from the plugin, and its cost in memory, from the configs alone."""

from collections.abc import Iterator
from dataclasses import replace

from dflash_plugin.checkpoint.errors import UnstatedSizes
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.target import TargetSpec, fit_to_target
from dflash_plugin.cli.offers import FULL, serve_command
from dflash_plugin.cli.pair_findings import planned_target
from dflash_plugin.cli.plan import (
    NO_TREES_ASKED,
    Plan,
    describe_draft_memory,
    describe_history,
    describe_states,
    describe_verification,
)
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.cli.wrapped_findings import read_draft_config
from dflash_plugin.options.presets import (
    count_wanted_spec_tokens,
    fit_to_sample_methods,
    only_prefills,
    resolve_with_draft,
    resolve_without_draft,
)
from dflash_plugin.options.schema import LOOKUP_DEPTH, Options, check_options
from dflash_plugin.options.support import Deployment
from dflash_plugin.options.wrapped import expected_offer, reason_for_vllm_alone, resolve_wrapped

_ADD_KEY = 'Add "speculator_options": {"preset": "full"} to the config.'
_PIPELINED_FAMILIES = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v4", "kimi_k2", "kimi_linear"),
    *("qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma4_text", "gpt_oss", "llama", "mistral"),
)


def _read_deployment(
    serve_args: ServeArgs, vocab_size: int, on_gpu: bool
) -> tuple[TargetSpec, Deployment] | None:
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
        is_mla=geometry.is_mla,
        is_recurrent=geometry.is_recurrent,
        is_two_sided=target.is_two_sided,
        dp_size=serve_args.dp_size,
        pp_size=serve_args.pp_size,
    )
    return target, deployment


def forecast_wrapped(serve_args: ServeArgs, on_gpu: bool) -> list[Finding]:
    if not serve_args.has_key:
        message = "Without speculator_options, vLLM serves it with no help from the plugin."
        return [Finding("warning", "method", message, _ADD_KEY)]
    if (found := _read_deployment(serve_args, 1, on_gpu)) is None:
        return describe_history(serve_args)
    target, deployment = found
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
    plan = _plan(serve_args, deployment, options)
    return [_verification(plan), *describe_states(plan, target), *describe_history(serve_args)]


def forecast(serve_args: ServeArgs, draft: DraftSpec | None, on_gpu: bool) -> list[Finding]:
    """For a draft on the plugin's own DFlash model, or for lookup alone."""
    if (found := _read_deployment(serve_args, draft.vocab_size if draft else 1, on_gpu)) is None:
        return describe_history(serve_args)
    target, deployment = found
    options = _resolve(serve_args, draft, deployment)
    plan = _plan(serve_args, deployment, options)
    findings = [_verification(plan)]
    if draft:
        draft = fit_to_target(draft, target).with_window(options.draft_window)
        findings += _pipeline(serve_args, target)
        findings += describe_draft_memory(serve_args, draft, target)
    return [*findings, *describe_states(plan, target), *describe_history(serve_args)]


def _resolve(serve_args: ServeArgs, draft: DraftSpec | None, deployment: Deployment) -> Options:
    given = check_options(serve_args.speculative.get("speculator_options"))
    if draft is None:
        return resolve_without_draft(given, serve_args.depth or LOOKUP_DEPTH, deployment)
    options = resolve_with_draft(given, serve_args.depth or draft.trained_depth, deployment)
    key = given if serve_args.has_key else None
    return fit_to_sample_methods(options, key, serve_args.sample_methods, deployment)


def _plan(serve_args: ServeArgs, deployment: Deployment, options: Options) -> Plan:
    if only_prefills(serve_args.speculative):
        options = options.plain()
    return Plan(serve_args, deployment, options, count_wanted_spec_tokens(options, deployment))


def _verification(plan: Plan) -> Finding:
    finding, serve_args = describe_verification(plan), plan.serve_args
    if serve_args.has_key or plan.reason_for_chains != NO_TREES_ASKED:
        return finding
    with_key = replace(serve_args, speculative=serve_args.speculative | FULL)
    return replace(finding, fix=f"The full preset has trees. {serve_command(with_key)}")


def _pipeline(serve_args: ServeArgs, target: TargetSpec) -> Iterator[Finding]:
    if serve_args.pp_size > 1 and target.family not in _PIPELINED_FAMILIES:
        message = f"We do not know that {target.family} passes hidden states down a pipeline."
        fix = "If vLLM refuses the draft, serve with lookup alone, which needs none."
        yield Finding("warning", "pipeline", message, fix)
