"""Checks a `--speculative-config` before any server starts."""

import argparse
import dataclasses
import difflib
import json
from typing import Any

from dflash_plugin.options.schema import check_options

_OPTIONS = "speculator_options"
_NO_SUCH_KEY = "dflash_plugin_only_checks"


def speculative_settings(text: str) -> dict[str, Any]:
    """An argument's type."""
    try:
        given = json.loads(text)
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        settings = {key.replace("-", "_"): value for key, value in given.items()}  # As vLLM does.
        if not isinstance(settings.get(_OPTIONS, {}), dict):
            raise ValueError(f"{_OPTIONS} must be a JSON object")
        check_options(settings.get(_OPTIONS))
        if others := {key: value for key, value in settings.items() if key != _OPTIONS}:
            _check_no_stray_option(others)
            _check_with_vllm(others)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
    return settings


def _check_no_stray_option(settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        try:
            check_options({key: None})
        except ValueError:
            continue
        fix = json.dumps({_OPTIONS: {key: value}})
        raise ValueError(f"{key} is one of the plugin's options. Write {fix}.")


def _check_with_vllm(settings: dict[str, Any]) -> None:
    from pydantic import ValidationError

    from dflash_plugin.engine.compat.config import SpeculativeConfig

    keys = [field.name for field in dataclasses.fields(SpeculativeConfig) if field.init]
    for key in settings:
        if key not in keys:
            close = difflib.get_close_matches(key, keys, 1)
            fix = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(keys)}."
            raise ValueError(f"--speculative-config has no key {key!r}. {fix}")
    try:
        # With one key that fails, pydantic checks each value and stops before vLLM reads a model.
        SpeculativeConfig(**settings, **{_NO_SUCH_KEY: True})
    except ValidationError as failure:
        for error in failure.errors():
            if (name := error["loc"][0]) != _NO_SUCH_KEY:
                raise ValueError(f"{name} is {error['input']!r}. {error['msg']}.") from None
