"""What `doctor` says of a target that comes with no draft."""

import shlex
from dataclasses import replace
from typing import Any, NamedTuple

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError, UnstatedSizes
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.published import published_drafts
from dflash_plugin.checkpoint.target import TargetSpec, read_target
from dflash_plugin.checkpoint.wrapped_pair import has_mtp_layers
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.options.schema import LOOKUP_DEPTH

FULL = {"speculator_options": {"preset": "full"}}
LOOKUP = {
    "method": "dflash",
    "num_speculative_tokens": LOOKUP_DEPTH,
    "speculator_options": {"lookup": True},
}


class Offer(NamedTuple):
    kind: str
    message: str
    speculative: dict[str, Any]


def list_drafts(target: str) -> list[Offer]:
    """Those that come with the target are first."""
    offers = []
    if source.find_subfolder(target, "dflash"):
        settings = {"method": "dflash", "subfolder": "dflash"}
        offers.append(Offer("subfolder", "It has a draft in its folder dflash/.", settings | FULL))
    try:
        if has_mtp_layers(spec := read_target(target)):
            message = "Its config states MTP layers, which draft with no further download."
            offers.append(Offer("mtp", message, _own_mtp(spec) | FULL))
    except UnstatedSizes:
        pass
    for draft in published_drafts(target):
        message = f"{draft['model']} is published for a model of this name."
        offers.append(Offer("published", message, draft | FULL))
    return offers


def offers_for(serve_args: ServeArgs) -> list[Finding]:
    try:
        drafts = list_drafts(serve_args.target)
    except DraftError as error:
        return [Finding("error", "target", str(error))]
    message = "With no draft, lookup speeds up answers that repeat their prompt or themselves."
    findings = [
        Finding("ok", kind, text, serve_command(replace(serve_args, speculative=settings)))
        for kind, text, settings in (Offer("lookup", message, LOOKUP), *drafts)
    ]
    if drafts:
        message = "For a fine-tune or unusual traffic, train a draft of your own."
    else:
        message = "We know of no published draft for it. A draft speeds up any answer."
    fix = ""
    if model := serve_args.model_words:
        fix = "To train one: " + shlex.join(
            ["dflash-plugin", "distill", *model, "--out", "my-draft"]
        )
    return [*findings, Finding("ok", "distill", message, fix)]


def serve_command(serve_args: ServeArgs) -> str:
    if words := serve_args.serve_words():
        return f"To serve: {shlex.join(['vllm', 'serve', *words])}"
    return "Give the target's folder or id to get the command."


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
