"""What vLLM's own recipes gain from `"speculator_options": {"preset": "full"}`.

    python -m benchmarks.vllm_recipes vllm-0.36.0.tar.gz

It reads each recipe's default speculative config and its own flags, for one NVIDIA GPU rank, and
asks the functions that the engine asks. It loads no model. A recipe holds no `config.json`, so the
kinds of layer are those of FAMILIES, which is model-labelled from the recipes and vLLM's source.
"""

import argparse
import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dflash_plugin.options.presets import reason_for_builtin, resolve_with_draft
from dflash_plugin.options.support import Deployment, reason_for_chains
from dflash_plugin.options.wrapped import (
    expected_offer,
    reason_for_vllm_alone,
    resolve_wrapped,
    usual_name,
)

_GDN = {"is_recurrent": True, "config": {"model_type": "qwen3_5_text"}}
_INDEXER = {"config": {"index_topk": 1}}
FAMILIES: dict[str, dict[str, Any]] = {  # The first that matches a model's name counts.
    r"Qwen4|Qwen3\.8-Flash|MiniMax-M3|Step-5": _INDEXER,
    r"DeepSeek-V(3\.2|4)|GLM-5|Macaron|ERNIE-5|dots3|Mistral-Large-4|Hy4|Kimi-K3\.1": _INDEXER,
    r"Qwen3-Next|Qwen3\.|Intern-S2|MiniCPM-OCR": _GDN,
    r"Kimi-K3|Ling-3|Nemotron|Inkling|ZAYA": {"is_recurrent": True},
    r"Kimi-K2|Mistral-Small-4": {"is_mla": True},
    r"gemma-4-\d": {"is_two_sided": True},
    r"MiMo-V2": {"config": {"head_dim": 192, "v_head_dim": 128}},
    r"gemma-4-E|Qwen3-|Llama-3|gpt-oss|GLM-(4|OCR)|ERNIE-4|Mistral-Medium|Step-3|Hy3": {},
    r"Ergo|Mellum2|Muse-|MiniCPM5|Laguna|Beam|Ripple": {},
}
_SHORT_FLAGS = {"--spec-method": "method", "--spec-tokens": "num_speculative_tokens"}


class Verdict(NamedTuple):
    gains: bool  # Lookup and the budget.
    reason: str | None  # For no trees.


def read_recipes(archive: Path) -> Iterator[dict[str, Any]]:
    with tarfile.open(archive) as files:
        for member in files:
            if re.search(r"/recipes/models/.*\.yaml$", member.name) and member.isfile():
                yield yaml.safe_load(files.extractfile(member))  # type: ignore[arg-type]


def default_flags(recipe: dict[str, Any]) -> list[str]:
    mode = recipe["features"]["spec_decoding"]
    if "modes" in mode:
        mode = mode["modes"][mode["default_mode"]]
    own = mode.get("args") or mode["hardware_overrides"]["nvidia"]["args"]
    return [str(word) for word in (*(recipe["model"].get("base_args") or ()), *own)]


def speculative_config(flags: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for flag, value in pairwise(flags):
        name, _, key = flag.partition(".")
        if name.replace("_", "-") == "--speculative-config" or name in _SHORT_FLAGS:
            key = _SHORT_FLAGS.get(name, key)
            settings |= (
                {key: int(value) if value.isdigit() else value} if key else json.loads(value)
            )
    method = usual_name(settings.get("method", "mtp"))  # Gemma's assistants name none.
    return settings | {"method": method, "speculator_options": {"preset": "full"}}


def judge(recipe: dict[str, Any]) -> Verdict:
    name, flags = recipe["model"]["model_id"], default_flags(recipe)
    family = next((each for marks, each in FAMILIES.items() if re.search(marks, name)), None)
    plain = {"config": {}, "is_mla": False, "is_recurrent": False, "is_two_sided": False}
    has_experts = recipe["model"]["architecture"] == "moe"
    deployment = Deployment(on_gpu=True, has_experts=has_experts, **plain | (family or {}))
    settings = speculative_config(flags)
    offer = expected_offer(settings, f"{name} {settings.get('model')}")
    if reason := reason_for_vllm_alone(settings, offer, deployment) or reason_for_builtin(settings):
        return Verdict(False, reason)
    if blocked := [x for x in flags if re.search("context.parallel|monokernel", x)]:
        return Verdict(False, f"it has {blocked[0]}")
    given, depth = settings["speculator_options"], settings["num_speculative_tokens"]
    if settings["method"] == "dflash":
        options = resolve_with_draft(given, depth, deployment)
    else:
        options = resolve_wrapped(settings, deployment)
    gains = options.lookup and options.budget == "auto"
    if family is None:
        return Verdict(gains, "its family is not labelled here")
    cache = flags[flags.index("--kv-cache-dtype") + 1] if "--kv-cache-dtype" in flags else "auto"
    return Verdict(gains, reason_for_chains(deployment, cache))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="vLLM's source distribution")
    names: dict[Verdict, list[str]] = defaultdict(list)
    for recipe in read_recipes(parser.parse_args(words).archive):
        if "spec_decoding" in (recipe.get("features") or {}):
            names[judge(recipe)].append(recipe["model"]["model_id"].rpartition("/")[2])
    gaining = sum(len(each) for verdict, each in names.items() if verdict.gains)
    print(f"{gaining} of {sum(map(len, names.values()))} recipes gain lookup and the budget.")
    for verdict, each in sorted(names.items(), key=lambda x: (not x[0].gains, -len(x[1]))):
        outcome = "get chains" if verdict.gains else "are served as vLLM serves them"
        outcome = f"{outcome}, because {verdict.reason}" if verdict.reason else "get trees"
        print(f"\n{len(each)} {outcome}:\n  {', '.join(sorted(each))}")


if __name__ == "__main__":
    main()
