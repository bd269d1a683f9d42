"""What a line gives as it stands, and what it would with the full preset."""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig

from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.target import fit_to_target
from dflash_plugin.cli import plan
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.offers import FULL, LOOKUP, list_drafts
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.cli.serve_line.cards import Card
from dflash_plugin.cli.serve_line.configuring import (
    configure,
    parse,
    speculative_settings,
)
from dflash_plugin.cli.serve_line.fit import describe_fit
from dflash_plugin.cli.serve_line.words import ServeLine
from dflash_plugin.engine.compat.config import our_options
from dflash_plugin.engine.config.fallback import reason_for_vllm_layers
from dflash_plugin.engine.config.resolved import (
    connectors_of,
    deployment_of,
    draft_of,
    options_of,
    read_target,
)
from dflash_plugin.engine.config.speculative import PluginConfig
from dflash_plugin.options.connectors import is_split

_USUAL_CARD = Card("H100", 79 << 30)  # For a batch's default limits.
_LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")


def check_line(line: ServeLine, card: Card | None, on_gpu: bool, tries_full: bool) -> list[Finding]:
    arguments = parse(line)
    findings = _describe(arguments, card, on_gpu)
    if not tries_full or findings[0].level == "error":
        return findings
    return findings + _try_full(line, arguments, findings, card, on_gpu)


def _describe(arguments: argparse.Namespace, card: Card | None, on_gpu: bool) -> list[Finding]:
    try:
        config, warnings = configure(arguments, card or (_USUAL_CARD if on_gpu else None))
    except CommandError as error:
        return [Finding("error", "config", f"The server would not start. {error}")]
    spec, serve_args = config.speculative_config, _serve_args_of(config, arguments)
    target, draft = read_target(config.model_config), None
    findings = [Finding("ok", "config", "vLLM accepts the line, and any draft fits its target.")]
    findings += [Finding("warning", "config", line) for line in warnings]
    if our_options(config):
        options = options_of(spec)
        deployment = replace(deployment_of(spec), on_gpu=on_gpu)
        decided = plan.Plan(
            serve_args,
            deployment,
            options,
            config.num_speculative_tokens,
            reason_for_vllm_layers(config),
        )
        findings.append(plan.describe_verification(decided))
        if isinstance(spec.speculator_config, PluginConfig):
            draft = fit_to_target(draft_of(spec), target).with_window(options.draft_window)
            findings += plan.describe_draft_memory(serve_args, draft, target)
        findings += [*plan.describe_states(decided, target), *plan.describe_history(serve_args)]
        if options.one_state and is_split(connectors_of(config)):
            findings.append(Finding("ok", "split", "The other side must have one_state too."))
    else:
        served = (
            f"vLLM serves {spec.method} with no help from the plugin."
            if spec
            else "It does not speculate."
        )
        findings.append(Finding("ok", "verifies", served))
    if card:
        findings.append(describe_fit(config, serve_args, target, draft, card))
    return findings


def _serve_args_of(config: VllmConfig, arguments: argparse.Namespace) -> ServeArgs:
    parallel = config.parallel_config
    return ServeArgs(
        target=config.model_config.model,
        speculative=speculative_settings(arguments),
        tp_size=parallel.tensor_parallel_size,
        dp_size=parallel.data_parallel_size,
        pp_size=parallel.pipeline_parallel_size,
        cache_dtype=config.cache_config.cache_dtype,
        uses_replayssm=config.cache_config.use_replayssm,
    )


def _full_configs(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The line's own draft. If it has none, each one that is on offer, and then lookup alone."""
    settings = speculative_settings(arguments)
    if settings and (settings.get("method") or settings.get("model")) not in _LOOKUP_METHODS:
        options = (settings.get("speculator_options") or {}) | FULL["speculator_options"]
        yield settings | {"speculator_options": options}
        return
    with suppress(DraftError):  # Only vLLM can read a target in an object store.
        yield from (offer.speculative for offer in list_drafts(arguments.model))
    yield LOOKUP


def _try_full(
    line: ServeLine,
    arguments: argparse.Namespace,
    given: list[Finding],
    card: Card | None,
    on_gpu: bool,
) -> list[Finding]:
    """Its findings are named `full...`. None is an error, as the line itself will start."""
    refusals = []
    for settings in _full_configs(arguments):
        full_line = line.with_speculative(settings)
        accepted, *findings = _describe(parse(full_line), card, on_gpu)
        if accepted.level == "error":
            name = settings.get("model") or settings.get("method")
            refusals.append(Finding("warning", "full_refused", f"With {name}: {accepted.message}"))
            continue
        (verifies,) = (each for each in findings if each.check == "verifies")
        changes = [
            replace(
                each, check=f"full_{each.check}", level="ok" if each.level == "ok" else "warning"
            )
            for each in findings
            if each not in given and each is not verifies
        ]
        if verifies in given and not changes:
            return refusals
        return [
            *refusals,
            *changes,
            Finding("ok", "full", verifies.message, f"To serve: {full_line}"),
        ]
    return refusals
