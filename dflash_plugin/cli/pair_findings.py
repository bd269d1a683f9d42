"""The server's own two checks, from configs: of the draft alone, then of the pair."""

from dataclasses import replace

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError, UnstatedSizes
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.inspection import Inspection, inspect_draft
from dflash_plugin.checkpoint.pair import Serving, check_pair
from dflash_plugin.checkpoint.target import TargetSpec, read_target
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.options.schema import MAX_NODES


def pair_findings(serve_args: ServeArgs, draft: str) -> list[Finding]:
    try:
        inspection = inspect_draft(draft, serve_args.speculative.get("revision"))
        reason = inspection.builtin_reason or serve_args.fallback_reason
        findings = [*inspection.warnings, *_fit(serve_args, inspection, reason)]
    except DraftError as error:
        return [Finding("error", "pair", str(error))]
    if serve_args.depth and serve_args.depth > MAX_NODES and not reason:
        message = f"num_speculative_tokens is {serve_args.depth}."
        findings.append(Finding("error", "block", message, f"Set it to {MAX_NODES} or less."))
    if any(finding.level == "error" for finding in findings):
        return findings
    if reason or inspection.spec is None:
        message = f"vLLM's own DFlash will serve it, because {reason}."
        return [*findings, Finding("warning", "pair", message)]
    depth = inspection.spec.trained_depth
    message = f"The draft fits, and was trained for num_speculative_tokens {depth}."
    return [*findings, Finding("ok", "pair", message)]


def planned_target(serve_args: ServeArgs, vocab_size: int) -> TargetSpec:
    target = read_target(serve_args.target, vocab_size=vocab_size)
    if serve_args.dtype in (None, "auto"):
        return target
    return replace(
        target,
        dtype={"half": "float16", "float": "float32"}.get(serve_args.dtype, serve_args.dtype),
    )


def _fit(serve_args: ServeArgs, inspection: Inspection, reason: str | None) -> list[Finding]:
    unchecked = "The server will check the pair as it starts."
    if inspection.spec is None:
        source.find_config(serve_args.target)
        return [Finding("warning", "sizes", "The draft has keys of its own class.", unchecked)]
    try:
        target = planned_target(serve_args, inspection.spec.vocab_size)
    except UnstatedSizes as why:
        return [Finding("warning", "sizes", str(why), unchecked)]
    serving = Serving(
        depth=serve_args.depth,
        ranks=serve_args.tp_size,
        tables=inspection.tables,
        pp_size=serve_args.pp_size,
        fallback_reason=None if inspection.is_relative else reason,
        is_relative=inspection.is_relative,
    )
    return check_pair(inspection.spec, target, serving)
