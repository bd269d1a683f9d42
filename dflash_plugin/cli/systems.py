"""The systems that `bench` compares, and the `--speculative-config` of each."""

import argparse
from typing import Any

from dflash_plugin.cli.arguments import (
    builtin_config,
    check_system,
    for_plugin,
    is_wrapped,
    plugin_config,
)
from dflash_plugin.cli.errors import UsageError
from dflash_plugin.cli.speculative import speculative_settings
from dflash_plugin.options.schema import MAX_NODES

Configs = dict[str, dict[str, Any] | None]  # By a system's name.

_NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 8,
}
_SUFFIX = {"method": "suffix", "num_speculative_tokens": 8}
_STANDARD = ("plain", "ngram", "built-in", "plugin")


def variant(text: str) -> tuple[str, dict[str, Any]]:
    name, equals, settings = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=JSON")
    changes = speculative_settings(settings)
    if changes.get("speculator_options") is not None and not is_plugin(name):
        raise argparse.ArgumentTypeError(
            f"{name!r} runs without the plugin, so it takes no speculator_options. Leave them out, "
            "or use a NAME that starts with none of 'ngram', 'suffix' and 'built-in'."
        )
    return name, changes


def is_plugin(name: str) -> bool:
    return not name.startswith(("ngram", "suffix", "built-in"))


def check_names(arguments: argparse.Namespace) -> None:
    added = [name for name, _ in arguments.add]
    names = dict.fromkeys([*_STANDARD, "suffix", *added])
    if unknown := set(arguments.skip) - set(names):
        raise UsageError(f"--skip names {min(unknown)!r}; the systems are {', '.join(names)}.")


def _check_system(target: str, name: str, speculative: dict[str, Any]) -> None:
    depth = int(speculative.get("num_speculative_tokens", 0))
    if speculative["method"] != "ngram" and is_plugin(name) and depth > MAX_NODES:
        raise UsageError(f"{name}: num_speculative_tokens is {depth}; the most is {MAX_NODES}.")
    check_system(target, speculative)


def remembers(speculative: dict[str, Any] | None) -> bool:
    """Whether it would look up a prompt's answer, if it were sent that prompt again."""
    settings = speculative or {}
    has_history = (settings.get("speculator_options") or {}).get("history_tokens")
    return bool(has_history) or settings.get("method") == "suffix"


def list_systems(arguments: argparse.Namespace) -> Configs:
    """Each is checked here, so that none fails after others were timed."""
    builtin = builtin_config(arguments)
    plugin = plugin_config(arguments, builtin)
    systems = dict(zip(_STANDARD, (None, _NGRAM, builtin, for_plugin(plugin)), strict=True))
    if arguments.draft is None and not is_wrapped(builtin):
        del systems["built-in"]
    if remembers(plugin):
        systems["suffix"] = _SUFFIX
    for name, changes in arguments.add:
        if is_plugin(name):
            systems[name] = for_plugin(plugin | changes)
        elif name.startswith("ngram"):
            systems[name] = _NGRAM | changes
        elif name.startswith("suffix"):
            systems[name] = _SUFFIX | changes
        else:
            systems[name] = builtin | changes
    chosen = {name: config for name, config in systems.items() if name not in arguments.skip}
    if not chosen:
        raise UsageError("--skip leaves nothing to run.")
    for name, config in chosen.items():
        if config is not None:
            _check_system(arguments.target, name, config)
    return chosen
