"""Arguments that several subcommands take."""

import argparse
import contextlib
import json
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.drafting.options import check_options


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


def speculative_settings(text: str) -> dict[str, Any]:
    try:
        settings = json.loads(text)
        if not isinstance(settings, dict) or not isinstance(
            settings.get("speculator_options", {}), dict
        ):
            raise ValueError("it and its speculator_options must be JSON objects")
        check_options(settings.get("speculator_options"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
    return settings


def add_deployment(parser: argparse.ArgumentParser) -> None:
    """A pair, how to serve it, and what to ask it."""
    parser.add_argument("target", metavar="TARGET")
    parser.add_argument("draft", metavar="DRAFT")
    parser.add_argument(
        "--num-speculative-tokens", type=positive, metavar="K", help="default: as trained"
    )
    parser.add_argument(
        "--speculative-config", type=speculative_settings, default={}, metavar="JSON",
        help="more keys for the plugin's, such as speculator_options",
    )  # fmt: skip
    parser.add_argument(
        "--serve-args", type=shlex.split, default=[], metavar="ARGS",
        help="for every vllm serve, as in --serve-args='--dtype float32 -tp 2'",
    )  # fmt: skip
    parser.add_argument(
        "--dataset-path", type=Path, nargs="+", metavar="PATH",
        help="JSONL or text files of prompts, or folders of them; default: a small built-in set",
    )  # fmt: skip
    parser.add_argument("--num-prompts", type=positive, metavar="N", help="the most from each file")
    parser.add_argument(
        "--output-len", type=positive, default=128, metavar="N", help="default: 128"
    )


def dflash_config(arguments: argparse.Namespace) -> dict[str, Any]:
    """The `--speculative-config` that vLLM's own DFlash also takes, once the pair has passed."""
    from dflash_plugin.cli.doctor import pair_findings

    depth = arguments.num_speculative_tokens
    if errors := [
        f for f in pair_findings(arguments.target, arguments.draft, depth) if f.level == "error"
    ]:
        raise CommandError(" ".join(map(str, errors)))
    depth = depth or read_draft(arguments.draft).trained_depth
    return {"method": "dflash", "model": arguments.draft, "num_speculative_tokens": depth}
