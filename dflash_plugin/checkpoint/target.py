"""What a draft needs to know of its target."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import AliasChoices, Field

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError, UnstatedSizes
from dflash_plugin.checkpoint.fields import Dimension, LayerCount, Section, TokenCount
from dflash_plugin.checkpoint.geometry import Geometry, read_geometry
from dflash_plugin.checkpoint.spec import DraftSpec

_WRAPPERS = ("thinker_config", "text_config", "llm_config", "language_config")
_TWO_SIDED_FAMILIES = (
    "bagel",
    "gemma3",
    "molmo2",
    "molmo3",
    "moondream3",
    "paligemma",
    "shieldgemma2",
)
_MISTRAL_CONFIG = "params.json"


@dataclass(frozen=True)
class TargetSpec:
    family: str
    hidden_size: int
    layers: int
    vocab_size: int
    dtype: str | None
    streams: int = 1  # Parallel residual streams, as in DeepSeek-V4.
    heads: int | None = None  # Left out where vLLM has checked them already.
    geometry: Geometry | None = None
    config: Mapping[str, Any] = field(default_factory=dict, compare=False)  # Of its language model.
    is_two_sided: bool = False


def _named(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class _TargetKeys(Section):
    model_type: str = ""
    hidden_size: Dimension | None = _named("hidden_size", "n_embd", "d_model", "dim")
    layers: LayerCount | None = _named("num_hidden_layers", "num_layers", "n_layer", "n_layers")
    vocab_size: TokenCount | None = _named("unpadded_vocab_size", "vocab_size", "padded_vocab_size")
    dtype: str | None = _named("dtype", "torch_dtype")
    num_attention_heads: Any = None  # Some list one count for each layer.
    hc_mult: LayerCount = 1


def _language_model(raw: Any) -> Any:
    """A wrapper's own keys fill in for those that its language model lacks."""
    for key in _WRAPPERS:
        if isinstance(raw, dict) and isinstance(raw.get(key), dict):
            inner = _language_model(raw[key])
            return raw | {name: value for name, value in inner.items() if value is not None}
    return raw


def _is_two_sided(outer: dict[str, Any], text: dict[str, Any]) -> bool:
    """As vLLM decides it, for a server that takes images. Such an image's tokens see each other."""
    is_listed = outer.get("model_type") in _TWO_SIDED_FAMILIES
    has_images = text.get("use_bidirectional_attention") == "vision"
    return bool(outer.get("is_mm_prefix_lm", is_listed) or has_images or outer.get("rswa_window"))


def read_target(model: str, revision: str | None = None, vocab_size: int = 0) -> TargetSpec:
    """`vocab_size` stands in where the config states none, as Gemma 3's does not."""
    path = source.find_config(model, revision)
    if not path.exists() and path.with_name(_MISTRAL_CONFIG).exists():
        path = path.with_name(_MISTRAL_CONFIG)
    outer = source.read_json(path)
    raw = _language_model(outer)
    keys = _TargetKeys.read(raw, str(path))
    vocab_size = keys.vocab_size or vocab_size
    if not (keys.hidden_size and keys.layers and vocab_size):
        message = f"{path} does not state all of hidden_size, num_hidden_layers and vocab_size."
        if keys.model_type:
            raise UnstatedSizes(message)
        raise DraftError(f"{message} Give a language model's folder.")
    return TargetSpec(
        family=keys.model_type,
        hidden_size=keys.hidden_size,
        layers=keys.layers,
        vocab_size=vocab_size,
        dtype=keys.dtype,
        streams=keys.hc_mult,
        heads=keys.num_attention_heads if isinstance(keys.num_attention_heads, int) else None,
        geometry=read_geometry(raw),
        config=raw,
        is_two_sided=_is_two_sided(outer, raw),
    )


def read_quantization(model: str) -> dict[str, Any]:
    """The config's `quantization_config`, which is empty if it has none."""
    path = source.find_config(model)
    raw = source.read_json(path) if path.exists() else {}
    return _language_model(raw).get("quantization_config") or {}


def has_own_code(model: str) -> bool:
    """Whether its config names classes that only `--trust-remote-code` loads."""
    path = source.find_config(model)
    return path.exists() and "auto_map" in source.read_json(path)


def reads_every_stream(draft: DraftSpec, target: TargetSpec) -> bool:
    """Whether it reads all of a layer's residual streams, one after another, and not their mean."""
    return target.streams > 1 and draft.aux_hidden_size == target.streams * target.hidden_size


def default_aux_layer_ids(target_layers: int, count: int) -> tuple[int, ...]:
    """The authors' rule: spread evenly from layer 1 to the third from last."""
    if count == 1:
        return (target_layers // 2,)
    return tuple(round(1 + i * (target_layers - 4) / (count - 1)) for i in range(count))


def fit_to_target(draft: DraftSpec, target: TargetSpec) -> DraftSpec:
    """Fill in what a checkpoint leaves to its target."""
    # z-lab's Gemma drafts were trained on Gemma's scaled embeddings, and do not say so.
    scale = math.sqrt(target.hidden_size) if target.family.startswith("gemma") else 1.0
    return replace(
        draft,
        aux_layer_ids=draft.aux_layer_ids
        or default_aux_layer_ids(target.layers, len(draft.layers)),
        embedding_scale=draft.embedding_scale or scale,
    )
