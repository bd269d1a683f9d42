"""Folders of tiny models, built on first use and kept for as long as their recipe is unchanged."""

import hashlib
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from dflash_plugin.cli.prompts import read_prompts
from harness import checkpoints, tiny_drafts, tiny_models
from harness.caches import CACHE

_HERE = Path(__file__).parent
_TRAINER = sorted((_HERE.parent / "dflash_plugin" / "distill").glob("*.py"))


def _digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


_TARGETS = CACHE / "models" / _digest([_HERE / "tiny_models.py"])
_DRAFTS = _TARGETS / _digest([*_TRAINER, Path(__file__), _HERE / "checkpoints.py"])
_OTHER_DRAFTS = _DRAFTS / _digest([_HERE / "tiny_drafts.py"])
_WRAPPERS = {
    "kimi": ("mla", tiny_models.wrap_as_kimi),
    "vision": ("hybrid", tiny_models.wrap_with_vision),
}

SHARED = _HERE.parents[1] / "shared" / "data"  # Published configs. Their tests skip without it.
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED = _HERE.parent / "dflash_plugin" / "bundled_draft"


class Pair(NamedTuple):
    target: Path
    draft: Path
    text_model: Path  # What transformers runs as the oracle.


def real_prompts(count):
    """The first conversations of each set that `make bench` sends."""
    sets = sorted((_HERE.parent / "benchmarks" / "prompts").glob("*.jsonl"))
    return [messages for path in sets for messages in read_prompts(path)[:count]]


def _built(name, build, cache=None):
    cache = cache or (_DRAFTS if "draft" in name else _TARGETS)
    folder, unfinished = cache / name, cache / f"{name}.partial"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{name}.lock"):
        if not folder.exists():
            for left in cache.glob(f"{name}.partial*"):
                shutil.rmtree(left)
            build(unfinished)
            unfinished.rename(folder)
    return folder


def tiny_target(family):
    return _built(family, lambda folder: tiny_models.train_target(family, folder))


def tiny_pair(family):
    if family in _WRAPPERS:
        inner, wrap = tiny_pair(_WRAPPERS[family][0]), _WRAPPERS[family][1]
        return inner._replace(target=_built(family, lambda folder: wrap(inner.target, folder)))
    target = tiny_target(family)
    draft = _built(f"{family}-draft", lambda folder: tiny_models.train_draft(target, folder))
    return Pair(target, draft, target)


def weak_draft(family):
    """A DFlash2 draft whose training has stopped early."""

    def build(folder):
        tiny_models.train_draft(tiny_pair(family).target, folder, steps=12, kind="dflash2")

    return _built(f"{family}-weak-draft", build)


def mla_draft():
    """For the MLA target, with the layers of Kimi-K3's draft: two-sided, and one with a window."""
    config = dict(
        attention_mode="mla",
        q_lora_rank=48,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=24,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=24,
    )
    config |= {k: v for k, v in tiny_models.DRAFT_CONFIG.items() if k != "num_key_value_heads"}

    def build(folder):
        tiny_models.train_draft(tiny_target("mla"), folder, kind="dflash2", draft_config=config)

    return _built("latent-draft", build)


def for_builtin(draft):
    """A copy that names vLLM's own class, with its aux layers ascending as that class needs."""

    def build(folder):
        from dflash_plugin.engine.config.fallback import builtin_name

        config, tensors = checkpoints.load(draft)
        architecture = builtin_name(config["architectures"][0])
        order = sorted(config["dflash_config"]["target_layer_ids"])
        config, tensors = checkpoints.with_aux_layers_in_order(config, tensors, order)
        checkpoints.save(folder, config | {"architectures": [architecture]}, tensors)

    return _built(f"{draft.name}-built-in", build)


class Wrapped(NamedTuple):
    """A target, and a config for one of vLLM's own speculators."""

    target: Path
    config: dict
    text_model: Path

    def with_key(self, options, **more):
        return self.config | {"speculator_options": options} | more


def wrapped_pair(method, family, depth=3, mtp_modules=1):
    target = tiny_target(family)
    config = {"method": method, "num_speculative_tokens": depth}
    if method == "mtp":
        build = partial(tiny_drafts.add_mtp, target, modules=mtp_modules)
        return Wrapped(_built(f"{family}-mtp-{mtp_modules}", build, _OTHER_DRAFTS), config, target)

    def build_dspark(folder):
        def train(backbone):
            tiny_models.train_draft(target, backbone, {"target_layer_ids": [0, 2]}, steps=30)

        tiny_drafts.as_dspark(_built(f"{family}-backbone-draft", train), folder)

    builders = {
        "eagle": partial(tiny_drafts.train_eagle, target),
        "eagle3": partial(tiny_drafts.train_eagle3, target),
        "draft_model": partial(tiny_drafts.train_draft_model, target),
        "dspark": build_dspark,
    }
    draft = _built(f"{family}-{method}", builders[method], _OTHER_DRAFTS)
    return Wrapped(target, config | {"model": str(draft)}, target)
