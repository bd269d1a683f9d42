"""Puts into words what a deployment's resolved options give, and what they cost in memory."""

from typing import NamedTuple

from dflash_plugin.checkpoint import memory
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.geometry import Geometry
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.target import TargetSpec
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.options.history import count_history_bytes
from dflash_plugin.options.presets import only_prefills
from dflash_plugin.options.schema import Options, check_options
from dflash_plugin.options.support import Deployment, reason_for_chains

NO_TREES_ASKED = "the options ask for no trees"


class Plan(NamedTuple):
    serve_args: ServeArgs
    deployment: Deployment
    options: Options
    num_spec_tokens: int
    reason_in_engine: str | None = None  # For chains. Only a whole serve line has such settings.

    @property
    def reason_for_chains(self) -> str | None:
        serve_args, options = self.serve_args, self.options
        if serve_args.pp_size > 1:
            return "pipeline parallelism is on"
        if serve_args.sample_methods.need_vllm_sampler(options):
            return "the sample methods need vLLM's sampler"
        reason = reason_for_chains(self.deployment, serve_args.cache_dtype or "auto")
        if reason := reason or self.reason_in_engine:
            return reason
        if not options.tree_nodes:
            return NO_TREES_ASKED
        return (
            "one_state is off" if self.deployment.is_recurrent and not options.one_state else None
        )


def format_size(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1024:.1f} KiB"


def describe_verification(plan: Plan) -> Finding:
    if only_prefills(plan.serve_args.speculative):
        return Finding("ok", "verifies", "It is a prefill side, and verifies nothing.")
    shape = f"trees of up to {plan.num_spec_tokens} nodes"
    if reason := plan.reason_for_chains:
        shape = f"chains of up to {plan.num_spec_tokens} tokens, because {reason}"
    options = plan.options
    message = (
        f"On {'a GPU' if plan.deployment.on_gpu else 'the CPU'} it verifies {shape}. "
        f"Lookup is {'on' if options.lookup else 'off'}, and the budget is {options.budget}."
    )
    return Finding("ok", "verifies", message)


def describe_history(serve_args: ServeArgs) -> list[Finding]:
    tokens = check_options(serve_args.speculative.get("speculator_options")).get("history_tokens")
    if not tokens or only_prefills(serve_args.speculative):
        return []
    size = format_size(count_history_bytes(tokens))
    message = (
        f"It keeps {tokens} tokens of finished answers, in {size} on each rank. "
        "Requests with the same cache_salt and LoRA adapter share them."
    )
    return [Finding("ok", "history", message)]


def cache_dtypes(
    serve_args: ServeArgs, target: TargetSpec, geometry: Geometry
) -> tuple[str | None, str | None]:
    """The target's, and a draft's. A sparse target's format is not for a draft."""
    theirs = target.dtype if serve_args.cache_dtype in (None, "auto") else serve_args.cache_dtype
    inherited = target.dtype if geometry.is_sparse else theirs
    return theirs, serve_args.speculative.get("kv_cache_dtype") or inherited


def describe_draft_memory(
    serve_args: ServeArgs, draft: DraftSpec, target: TargetSpec
) -> list[Finding]:
    if target.geometry is None:
        return []
    ranks = serve_args.tp_size
    target_dtype, own_dtype = cache_dtypes(serve_args, target, target.geometry)
    own, caches = memory.draft_cache_cost(draft, ranks, own_dtype), []
    if own.per_token:
        theirs = memory.target_cache_cost(target.geometry, ranks, target_dtype).per_token
        theirs //= serve_args.pp_size
        share = f", so {own.per_token / theirs:.0%} more" if theirs else ""
        caches.append(
            f"{format_size(own.per_token)} for each token "
            f"(the target's: {format_size(theirs)}{share})"
        )
    if own.per_request:
        caches.append(f"up to {format_size(own.per_request)} for each request")
    weights = format_size(memory.count_weight_bytes(draft, ranks, target.dtype))
    message = (
        f"On each {'last pipeline ' if serve_args.pp_size > 1 else ''}rank, the draft's weights "
        f"take {'under ' if draft.quantization else ''}{weights}, and its cache "
        f"{' and '.join(caches)}."
    )
    return [Finding("ok", "draft_memory", message)]


def describe_states(plan: Plan, target: TargetSpec) -> list[Finding]:
    if target.geometry is None or (layers := target.geometry.recurrence) is None:
        return []
    serve_args = plan.serve_args
    ranks = serve_args.tp_size * serve_args.pp_size
    keeps_one = plan.options.one_state or serve_args.uses_replayssm
    keeps_one = keeps_one or serve_args.speculative.get("prefill_skip_draft_verification", False)
    num_spec_tokens = 0 if keeps_one else plan.num_spec_tokens
    held = format_size(memory.count_state_bytes(layers, ranks, target.dtype, num_spec_tokens))
    states = f"{1 + num_spec_tokens} recurrent states" if num_spec_tokens else "one recurrent state"
    fix = ""
    is_possible = plan.deployment.max_one_state_rows and serve_args.pp_size == 1
    if num_spec_tokens and is_possible and not plan.reason_in_engine:
        one = format_size(memory.count_state_bytes(layers, ranks, target.dtype, 0))
        fix = f'With "one_state": true, or "preset": "full", it holds one, of {one}.'
    return [Finding("ok", "state_memory", f"A request holds {states}: {held} on each rank.", fix)]
