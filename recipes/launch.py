"""Runs `dflash-plugin doctor` and then `vllm serve` for a recipe. `--dry-run` prints the two.

vLLM keeps only the last `--speculative-config`, so the user's is merged into the recipe's here.
One that names another method takes its place.
"""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

_SHORT = {
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
}
_READ = (*_SHORT.values(), "--dtype", "--kv-cache-dtype")
_NAMING_KEYS = ("method", "model", "num_speculative_tokens")


def merge(base: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in more.items():
        name = key.replace("-", "_")
        if isinstance(value, dict) and isinstance(merged.get(name), dict):
            value = merge(merged[name], value)
        merged[name] = value
    return merged


def parse_settings(path: str, text: str) -> dict[str, Any]:
    """`path` is what follows the dot in `--speculative-config.speculator_options.preset`."""
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    for key in reversed(path.split(".") if path else []):
        value = {key: value}
    if not isinstance(value, dict):
        stop(f"--speculative-config is {text!r}; it must be a JSON object.")
    return value


def stop(message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(2)


def read_flags(words: Iterator[str]) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    """The speculative settings, the flags that `doctor` also takes, and all other words."""
    settings: dict[str, Any] = {}
    shared: dict[str, str] = {}
    others = []
    for word in words:
        name, equals, value = word.partition("=")
        flag, _, path = name.partition(".")
        flag = _SHORT.get(flag, flag.replace("_", "-"))
        if flag not in _READ:
            others.append(word)
            continue
        value = value if equals else next(words, "")
        if flag == "--speculative-config":
            settings = merge(settings, parse_settings(path, value))
        else:
            shared[flag] = value
    return settings, shared, others


def main(device: str, target: str, draft: str, tokens: str, *words: str) -> None:
    settings, shared, others = read_flags(word for word in words if word != "--dry-run")
    own = {"method": "dflash", "model": draft, "num_speculative_tokens": int(tokens)}
    is_dflash = settings.get("method", "dflash") == "dflash"
    speculative = merge(own if is_dflash else {}, settings)
    if is_dflash and not speculative["model"]:
        del speculative["model"]
        speculative = merge({"speculator_options": {"lookup": True}}, speculative)
    shared_words = [word for pair in shared.items() for word in pair]

    check = ["dflash-plugin", "doctor", *shared_words]
    if depth := speculative.get("num_speculative_tokens"):
        check += ["--num-speculative-tokens", str(depth)]
    named = _NAMING_KEYS if is_dflash else _NAMING_KEYS[1:]
    if further := {key: x for key, x in speculative.items() if key not in named}:
        check += ["--speculative-config", json.dumps(further)]
    if device == "gpu" and not os.environ.get("DFLASH_RECIPE_TEST"):
        check.append("--require-gpu")
    check += ["--", target, *filter(None, [speculative.get("model")])]
    serve = ["vllm", "serve", target, *shared_words]
    serve += ["--speculative-config", json.dumps(speculative), *others]

    if "--dry-run" in words:
        print(shlex.join(check), shlex.join(serve), sep="\n")
    elif status := subprocess.call(check):
        sys.exit(status)
    else:
        os.execvp(serve[0], serve)


if __name__ == "__main__":
    main(*sys.argv[1:])
