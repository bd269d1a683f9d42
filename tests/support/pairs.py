"""Folders of tiny models, built on first use and kept for as long as their recipe is unchanged."""

import hashlib
import shutil
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from tests.support import checkpoints, tiny_models

_HERE = Path(__file__).parent
_TRAINER = sorted((_HERE.parents[1] / "dflash_plugin" / "distill").glob("*.py"))
_RECIPE = b"".join(path.read_bytes() for path in (_HERE / "tiny_models.py", *_TRAINER))
_CACHE = _HERE.parents[1] / ".pytest_cache" / "models" / hashlib.sha256(_RECIPE).hexdigest()[:12]
_WRAPPERS = {
    "kimi": ("mla", tiny_models.wrap_as_kimi),
    "vision": ("hybrid", tiny_models.wrap_with_vision),
}

SHARED = _HERE.parents[2] / "shared" / "data"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTER = SHARED / "starter-draft"
BUNDLED = _HERE.parents[1] / "dflash_plugin" / "bundled_draft"


class Pair(NamedTuple):
    target: Path
    draft: Path
    text_model: Path  # What transformers runs as the oracle.


def _built(name, build):
    folder, partial = _CACHE / name, _CACHE / f"{name}.partial"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(_CACHE / f"{name}.lock"):
        if not folder.exists():
            for left in _CACHE.glob(f"{name}.partial*"):
                shutil.rmtree(left)
            build(partial)
            partial.rename(folder)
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
        tiny_models.train_draft(tiny_pair(family).target, folder, steps=30, kind="dflash2")

    return _built(f"{family}-weak-draft", build)


def for_the_built_in(draft):
    """A copy that names vLLM's own class, with its taps ascending as that class needs."""

    def build(folder):
        config, tensors = checkpoints.load(draft)
        order = sorted(config["dflash_config"]["target_layer_ids"])
        config, tensors = checkpoints.with_taps_in_order(config, tensors, order)
        checkpoints.save(folder, config | {"architectures": ["DFlashDraftModelBuiltIn"]}, tensors)

    return _built(f"{draft.name}-built-in", build)
