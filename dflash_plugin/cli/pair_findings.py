"""The server's own two checks, from configs: of the draft alone, then of the pair."""

from dataclasses import replace

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError, UnstatedSizes
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.inspection import Inspection, inspect_draft
from dflash_plugin.checkpoint.pair import Serving, check_pair
from dflash_plugin.checkpoint.target import TargetSpec, read_target
from dflash_plugin.cli.serve_args import Plan
from dflash_plugin.options.schema import MAX_NODES


def pair_findings(plan: Plan, draft: str) -> list[Finding]:
    try:
        inspection = inspect_draft(draft, plan.speculative.get("revision"))
        reason = inspection.built_in_reason or plan.hand_over_reason
        findings = [*inspection.warnings, *_fit(plan, inspection, reason)]
    except DraftError as error:
        return [Finding("error", "pair", str(error))]
    if plan.depth and plan.depth > MAX_NODES and not reason:
        message = f"num_speculative_tokens is {plan.depth}."
        findings.append(Finding("error", "block", message, f"Set it to {MAX_NODES} or less."))
    if any(finding.level == "error" for finding in findings):
        return findings
    if reason or inspection.spec is None:
        message = f"vLLM's own DFlash will serve it, because {reason}."
        return [*findings, Finding("warning", "pair", message)]
    depth = inspection.spec.trained_depth
    message = f"The draft fits, and was trained for num_speculative_tokens {depth}."
    return [*findings, Finding("ok", "pair", message)]


def planned_target(plan: Plan, vocab_size: int) -> TargetSpec:
    target = read_target(plan.target, vocab_size=vocab_size)
    if plan.dtype in (None, "auto"):
        return target
    return replace(
        target, dtype={"half": "float16", "float": "float32"}.get(plan.dtype, plan.dtype)
    )


def _fit(plan: Plan, inspection: Inspection, reason: str | None) -> list[Finding]:
    unchecked = "The server will check the pair as it starts."
    if inspection.spec is None:
        source.find_config(plan.target)
        return [Finding("warning", "sizes", "The draft has keys of its own class.", unchecked)]
    try:
        target = planned_target(plan, inspection.spec.vocab_size)
    except UnstatedSizes as why:
        return [Finding("warning", "sizes", str(why), unchecked)]
    serving = Serving(
        depth=plan.depth,
        ranks=plan.tensor_ranks,
        tables=inspection.tables,
        stages=plan.stages,
        hand_over_reason=None if inspection.is_relative else reason,
        is_relative=inspection.is_relative,
    )
    return check_pair(inspection.spec, target, serving)
