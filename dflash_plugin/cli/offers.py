"""What `doctor` says of a target that comes with no draft."""

import json
import shlex
from typing import Any

from dflash_plugin.checkpoint.errors import DraftError, UnstatedSizes
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.published import published_drafts
from dflash_plugin.checkpoint.target import TargetSpec, read_target
from dflash_plugin.checkpoint.wrapped_pair import has_mtp_layers
from dflash_plugin.options.schema import LOOKUP_DEPTH

_FULL = {"speculator_options": {"preset": "full"}}


def offers_for(target: str) -> list[Finding]:
    try:
        spec = read_target(target)
    except UnstatedSizes:  # Lookup needs none of them.
        spec = None
    except DraftError as error:
        return [Finding("error", "target", str(error))]
    model = target.removesuffix("config.json") or "."
    lookup = {"num_speculative_tokens": LOOKUP_DEPTH, "speculator_options": {"lookup": True}}
    message = "With no draft, lookup speeds up answers that repeat their prompt or themselves."
    findings = [Finding("ok", "lookup", message, _serve_command(model, lookup))]

    if spec and has_mtp_layers(spec):
        message = "Its config states MTP layers, which draft with no further download."
        findings.append(
            Finding("ok", "mtp", message, _serve_command(model, _own_mtp(spec) | _FULL))
        )
    for draft in published_drafts(target):
        message = f"{draft['model']} is published for a model of this name."
        findings.append(Finding("ok", "published", message, _serve_command(model, draft | _FULL)))
    if len(findings) > 1:
        message = "For a fine-tune or unusual traffic, train a draft of your own."
    else:
        message = "We know of no published draft for it. A draft speeds up any answer."
    command = shlex.join(["dflash-plugin", "distill", model, "--out", "my-draft"])
    return [*findings, Finding("ok", "distill", message, f"To train one: {command}")]


def _own_mtp(target: TargetSpec) -> dict[str, Any]:
    """Three tokens, as most recipes have, or one for each of several layers."""
    if "dspark_target_layer_ids" in target.config:  # Its layers under that name are DSpark's.
        return {"method": "dspark", "num_speculative_tokens": 5}
    keys = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
    counts = [count for key in keys if isinstance(count := target.config.get(key), int)]
    return {
        "method": "mtp",
        "num_speculative_tokens": max(counts) if max(counts, default=1) > 1 else 3,
    }


def _serve_command(model: str, settings: dict[str, Any]) -> str:
    speculative = json.dumps({"method": "dflash", **settings})
    command = shlex.join(["vllm", "serve", model, "--speculative-config", speculative])
    return f"To serve: {command}"
