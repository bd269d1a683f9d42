"""What the tools say of a config whose draft runs on one of vLLM's own speculators."""

from typing import Any

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError, UnstatedSizes
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.wrapped_pair import check_wrapped_pair, detect_method
from dflash_plugin.cli.pair_findings import planned_target
from dflash_plugin.cli.serve_args import ServeArgs


def read_draft_config(settings: dict[str, Any]) -> dict[str, Any]:
    path = source.find_config(settings["model"], settings.get("revision"))
    config = source.read_json(path)
    if not isinstance(config, dict):
        raise DraftError(f"{path} is not a JSON object. Give a draft's folder.")
    return config


def with_method(settings: dict[str, Any]) -> dict[str, Any]:
    """vLLM tells the method from a `model` that comes without one."""
    if settings.get("method") or not settings.get("model"):
        return settings
    try:
        method = detect_method(read_draft_config(settings))
    except DraftError:  # The check of a DFlash draft names the cause.
        return settings
    return settings | {"method": method} if method else settings


def wrapped_findings(serve_args: ServeArgs) -> list[Finding]:
    """The server's own check of the pair."""
    method, is_inside = serve_args.method, serve_args.draft in (None, serve_args.target)
    if is_inside and method not in ("mtp", "dspark"):
        return [
            Finding("error", "pair", f'The method "{method}" needs a draft.', 'Give its "model".')
        ]
    try:
        draft = None if is_inside else read_draft_config(serve_args.speculative)
        target = planned_target(serve_args, (draft or {}).get("vocab_size") or 1)
    except UnstatedSizes as why:
        return [
            Finding("warning", "sizes", str(why), "The server will check the pair as it starts.")
        ]
    except DraftError as error:
        return [Finding("error", "pair", str(error))]
    findings = check_wrapped_pair(method, draft, target)
    if any(finding.level == "error" for finding in findings):
        return findings
    message = f"The configs fit. vLLM's own speculator for {method} runs the draft."
    return [*findings, Finding("ok", "pair", message)]
