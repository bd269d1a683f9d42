"""What `doctor` says of a target that comes with no draft."""

import contextlib
import json
import shlex
from typing import Any

from dflash_plugin.checkpoint.errors import DraftError, UnstatedSizes
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.published import published_drafts
from dflash_plugin.checkpoint.target import read_target
from dflash_plugin.options.schema import LOOKUP_DEPTH


def offers_for(target: str) -> list[Finding]:
    try:
        with contextlib.suppress(UnstatedSizes):  # Lookup needs none of them.
            read_target(target)
    except DraftError as error:
        return [Finding("error", "target", str(error))]
    model = target.removesuffix("config.json") or "."
    lookup = {"num_speculative_tokens": LOOKUP_DEPTH, "speculator_options": {"lookup": True}}
    message = "With no draft, lookup speeds up answers that repeat their prompt or themselves."
    findings = [Finding("ok", "lookup", message, _serve_command(model, lookup))]

    drafts = published_drafts(target)
    for draft in drafts:
        message = f"{draft} is published for a model of this name."
        settings = {"model": draft, "speculator_options": {"preset": "full"}}
        findings.append(Finding("ok", "published", message, _serve_command(model, settings)))
    if drafts:
        message = "For a fine-tune or unusual traffic, train a draft of your own."
    else:
        message = "We know of no published draft for it. A draft speeds up any answer."
    command = shlex.join(["dflash-plugin", "distill", model, "--out", "my-draft"])
    return [*findings, Finding("ok", "distill", message, f"To train one: {command}")]


def _serve_command(model: str, settings: dict[str, Any]) -> str:
    speculative = json.dumps({"method": "dflash", **settings})
    command = shlex.join(["vllm", "serve", model, "--speculative-config", speculative])
    return f"To serve: {command}"
