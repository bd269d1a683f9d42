"""The model card of a trained draft."""

import json
import re
import shlex
from importlib import metadata
from typing import Any

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.distill.evaluation import Figures
from dflash_plugin.distill.settings import Settings

_FULL = {"preset": "full"}
_NOT_WORTH_IT = "This draft is not worth serving: it adds too little to lookup to pay for its pass."


def public_name(model: str) -> str:
    """A card gets published, so it leaves out where a folder lies."""
    return path.resolve().name if (path := source.local_path(model)) else model


def _serve_command(target: list[str], spec: DraftSpec, **settings: object) -> str:
    """`target` is its name, and any flag that it needs."""
    config = {"method": "dflash", **settings, "num_speculative_tokens": spec.trained_depth}
    return shlex.join(["vllm", "serve", *target, "--speculative-config", json.dumps(config)])


def _flags(settings: Settings) -> list[str]:
    flags = ["--trust-remote-code"] if settings.trust_remote_code else []
    return flags + (["--revision", settings.revision] if settings.revision else [])


def verdict(settings: Settings, spec: DraftSpec, figures: Figures) -> str:
    """What to serve, with the command."""
    target, draft = [settings.target, *_flags(settings)], str(settings.out)
    if figures.is_worth_serving:
        return (
            f"To serve it:\n{_serve_command(target, spec, model=draft, speculator_options=_FULL)}"
        )
    return f"{_NOT_WORTH_IT} Train for longer, or serve with lookup alone:\n" + _serve_command(
        target, spec, speculator_options={"lookup": True}
    )


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def model_card(settings: Settings, spec: DraftSpec, figures: Figures, facts: dict[str, Any]) -> str:
    """Names that the user chose stand only in code blocks and quoted strings."""
    target = settings.target
    base = "" if source.local_path(target) else f"base_model: {json.dumps(target)}\n"
    kind, name = "DFlash2" if spec.dflash2 else "DFlash", public_name(target)
    lines = [
        f"  {json.dumps(key)}: {json.dumps(value)}"
        for key, value in {"target": name, **facts}.items()
    ]
    details = "{\n" + ",\n".join(lines) + "\n}"
    aux_layer_ids = ", ".join(map(str, spec.aux_layer_ids or ()))
    command = _serve_command(
        [name, *_flags(settings)], spec, model="DRAFT", speculator_options=_FULL
    )
    caution = "Traffic unlike those prompts may give less."
    if not figures.is_worth_serving:
        caution = _NOT_WORTH_IT
    return f"""---
{base}tags: [dflash, speculative-decoding, draft-model]
---

# A {kind} draft

It proposes {spec.trained_depth} tokens at a time for one target, and writes no text by itself.
With DRAFT as this folder:

{_fenced("bash", command)}

It gives **{figures.draft:.2f} tokens per step** as a plain chain, on the target's greedy answers
to held-out prompts. Lookup alone gives {figures.lookup:.2f}, and the two together
{figures.together:.2f}. {caution}

## Training

`dflash-plugin distill` {metadata.version("dflash-plugin")} trained it on the target's own answers.
It has {len(spec.layers)} layers, and reads the target's layers {aux_layer_ids}.

{_fenced("json", details)}
"""
