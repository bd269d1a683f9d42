"""Arguments that several subcommands take."""

import argparse
import contextlib
import json
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.cli.errors import CommandError, UsageError
from dflash_plugin.cli.pair_findings import pair_findings
from dflash_plugin.cli.replay import OUTPUT_LEN
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.cli.speculative import speculative_settings
from dflash_plugin.cli.subfolder import with_subfolder_draft
from dflash_plugin.cli.wrapped_findings import with_method, wrapped_findings
from dflash_plugin.options.schema import LOOKUP_DEPTH, MAX_NODES, asks_for_lookup
from dflash_plugin.options.wrapped import METHOD_NAMES, usual_name


def number(
    kind: Callable[[str], float], holds: Callable[[float], bool], wanted: str
) -> Callable[[str], float]:
    """An argument's type. `wanted` describes the values for which `holds` does."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if holds(value := kind(text)) and value < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


positive = number(int, lambda value: value > 0, "a whole number above 0")
not_negative = number(float, lambda value: value >= 0, "a number of 0 or more")
share = number(float, lambda value: 0 < value <= 1, "a number above 0 and up to 1")


def add_deployment(parser: argparse.ArgumentParser, needs_target: bool = True) -> None:
    """A target and any draft, how to serve them, and what to ask."""
    parser.add_argument("target", metavar="TARGET", nargs=None if needs_target else "?")
    parser.add_argument("draft", metavar="DRAFT", nargs="?", help="default: lookup, with no draft")
    parser.add_argument(
        "--num-speculative-tokens",
        type=positive,
        metavar="K",
        help=f"default: as the draft was trained, or {LOOKUP_DEPTH} with none",
    )
    parser.add_argument(
        "--speculative-config",
        type=speculative_settings,
        default={},
        metavar="JSON",
        help="more keys, such as speculator_options; or a whole config for MTP, EAGLE and so on",
    )
    parser.add_argument(
        "--serve-args",
        type=shlex.split,
        default=[],
        metavar="ARGS",
        help="for every vllm serve, as in --serve-args='--dtype float32 -tp 2'",
    )
    add_prompt_files(parser, default="a small bundled set")
    parser.add_argument("--num-prompts", type=positive, metavar="N", help="the most from each file")
    parser.add_argument(
        "--output-len",
        type=positive,
        metavar="N",
        help=f"default: a request's own max_tokens, or else {OUTPUT_LEN}",
    )


def add_prompt_files(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--dataset-path",
        type=Path,
        nargs="+",
        metavar="PATH",
        help=f"JSON, JSONL, CSV, Parquet or text files, or folders of them; default: {default}",
    )
    parser.add_argument(
        "--prompt-column", metavar="NAME", help="the field that holds the prompt, if it is unusual"
    )


def check_will_serve(target: str, draft: str, depth: int | None, revision: str | None) -> None:
    serve_args = ServeArgs(target, {"num_speculative_tokens": depth, "revision": revision})
    _raise_errors(pair_findings(serve_args, draft))


def _raise_errors(findings: list[Finding]) -> None:
    if errors := [finding for finding in findings if finding.level == "error"]:
        raise CommandError(" ".join(map(str, errors)))


def check_system(target: str, speculative: dict[str, Any]) -> None:
    """Its keys may name another draft than the command's."""
    if is_wrapped(speculative):
        return _raise_errors(wrapped_findings(with_subfolder_draft(ServeArgs(target, speculative))))
    if speculative["method"] != "dflash":
        return
    depth = int(speculative["num_speculative_tokens"])
    if speculative.get("model"):
        check_will_serve(target, speculative["model"], depth, speculative.get("revision"))
    elif not asks_for_lookup(speculative.get("speculator_options")):
        raise UsageError(f'{json.dumps(speculative)} has no draft. Give DRAFT, or its "model".')
    elif depth > MAX_NODES:
        raise UsageError(f"num_speculative_tokens is {depth}; the most is {MAX_NODES}.")
    else:
        source.find_config(target)


def is_wrapped(speculative: dict[str, Any]) -> bool:
    method = usual_name(speculative.get("method") or "dflash")
    return method != "dflash" and method in METHOD_NAMES


def builtin_config(arguments: argparse.Namespace) -> dict[str, Any]:
    """The `--speculative-config` for vLLM's own speculator. A DFlash pair is checked on the way."""
    depth = arguments.num_speculative_tokens
    if is_wrapped(given := with_method(arguments.speculative_config)):
        settings = {"model": arguments.draft, "num_speculative_tokens": depth} | given
        return {k: v for k, v in settings.items() if k != "speculator_options" and v is not None}
    if arguments.draft is None:
        return {"method": "dflash", "num_speculative_tokens": depth or LOOKUP_DEPTH}
    check_will_serve(arguments.target, arguments.draft, depth, revision=None)
    depth = depth or read_draft(arguments.draft).trained_depth
    return {"method": "dflash", "model": arguments.draft, "num_speculative_tokens": depth}


def plugin_config(arguments: argparse.Namespace, builtin: dict[str, Any]) -> dict[str, Any]:
    return builtin | with_method(arguments.speculative_config)


def for_plugin(speculative: dict[str, Any]) -> dict[str, Any]:
    """The plugin serves another method only with its key, and no draft only with lookup."""
    if is_wrapped(speculative) and speculative.get("speculator_options") is None:
        return speculative | {"speculator_options": {"preset": "full"}}
    if speculative["method"] != "dflash" or speculative.get("model"):
        return speculative
    options = {"lookup": True} | (speculative.get("speculator_options") or {})
    others = {key: value for key, value in speculative.items() if key != "model"}
    return others | {"speculator_options": options}
