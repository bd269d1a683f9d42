"""What a draft needs to know of its target."""

import math
from dataclasses import dataclass, replace

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.fields import Fields
from dflash_plugin.checkpoint.parse import MAX_LAYERS, MAX_TOKENS, MAX_WIDTH
from dflash_plugin.checkpoint.spec import DraftSpec


@dataclass(frozen=True)
class TargetSpec:
    family: str
    hidden_size: int
    layers: int
    vocab_size: int
    dtype: str | None
    streams: int = 1  # Parallel residual streams, as in DeepSeek-V4.


def read_target(model: str, revision: str | None = None) -> TargetSpec:
    path = source.find_config(model, revision)
    top = Fields.of(source.read_json(path), str(path))
    wrapped = [key for key in ("text_config", "llm_config", "language_config") if key in top]
    text = top.section(wrapped[0]).then(top) if wrapped else top
    return TargetSpec(
        family=text.text("model_type", ""),
        hidden_size=text.integer("hidden_size", 1, MAX_WIDTH),
        layers=text.integer("num_hidden_layers", 1, MAX_LAYERS),
        vocab_size=text.integer("vocab_size", 2, MAX_TOKENS),
        dtype=text.text("dtype", text.text("torch_dtype", None)),
        streams=text.integer("hc_mult", 1, 64, 1),
    )


def default_taps(target_layers: int, count: int) -> tuple[int, ...]:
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
        taps=draft.taps or default_taps(target.layers, len(draft.layers)),
        embedding_scale=draft.embedding_scale or scale,
    )
