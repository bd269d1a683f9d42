"""Run `doctor` on a serve line, and then the line. Each serving recipe ends with this."""

import argparse
import json
import os
import shlex
import subprocess
from collections.abc import Iterator
from typing import Any

from dflash_plugin.cli.errors import UsageError
from dflash_plugin.options.schema import check_options

_FLAGS = ("--speculative-config", "--speculative_config", "-sc")
_DRY_RUN = "--dry-run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require-gpu", action="store_true", help="stop if vLLM would use the CPU")
    parser.add_argument("--draft", default="", help="a DFlash draft; default: lookup alone")
    parser.add_argument(
        "--speculative-config",
        default="{}",
        metavar="JSON",
        help="its further keys. One among WORDS is merged in, unless it names another method",
    )
    parser.add_argument(
        "words",
        nargs="+",
        metavar="WORDS",
        help=f"after --, the target and vLLM's flags. {_DRY_RUN} there prints the commands",
    )


def _merge(base: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in more.items():
        name = key.replace("-", "_")
        if isinstance(value, dict) and isinstance(merged.get(name), dict):
            value = _merge(merged[name], value)
        merged[name] = value
    return merged


def _parse_settings(path: str, text: str) -> dict[str, Any]:
    """`path` is what follows the dot in `--speculative-config.speculator_options.preset`."""
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    for key in reversed(path.split(".") if path else []):
        value = {key: value}
    if not isinstance(value, dict):
        raise UsageError(f"--speculative-config is {text!r}; it must be a JSON object.")
    return value


def _split_settings(words: Iterator[str]) -> tuple[dict[str, Any], list[str]]:
    """All the speculative settings, of which vLLM would keep only the last, and the other words."""
    settings: dict[str, Any] = {}
    others = []
    for word in words:
        name, equals, value = word.partition("=")
        flag, _, path = name.partition(".")
        if flag in _FLAGS:
            settings = _merge(settings, _parse_settings(path, value if equals else next(words, "")))
        else:
            others.append(word)
    return settings, others


def _choose_settings(arguments: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    if given.get("method", "dflash") != "dflash":
        return given
    own = {"method": "dflash", "model": arguments.draft}
    settings = _merge(own | _parse_settings("", arguments.speculative_config), given)
    if settings["model"]:
        return settings
    del settings["model"]
    return (
        settings
        if "subfolder" in settings
        else _merge({"speculator_options": {"lookup": True}}, settings)
    )


def run(arguments: argparse.Namespace) -> int:
    given, others = _split_settings(word for word in arguments.words if word != _DRY_RUN)
    settings = _choose_settings(arguments, given)
    if not isinstance(options := settings.get("speculator_options") or {}, dict):
        raise UsageError(f"speculator_options is {options!r}; it must be a JSON object.")
    try:
        check_options(options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    serve = ["vllm", "serve", *others, "--speculative-config", json.dumps(settings)]
    check = ["dflash-plugin", "doctor", "--as-given"]  # So it prints no line, which may hold a key.
    if arguments.require_gpu and not os.environ.get("DFLASH_RECIPE_TEST"):
        check.append("--require-gpu")
    if _DRY_RUN in arguments.words:
        print(shlex.join([*check, *serve]), shlex.join(serve), sep="\n")
        return 0
    if status := subprocess.call([*check, *serve]):
        return status
    os.execvp(serve[0], serve)
