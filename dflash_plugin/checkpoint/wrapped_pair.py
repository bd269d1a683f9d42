"""Checks a draft that vLLM's own classes load against its target.

Their configs share few keys, so only what no such class could serve is an error.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.target import TargetSpec

_SECTIONS = ("transformer_layer_config", "text_config", "dflash_config", "eagle_config")
_LAYER_KEYS = (
    "eagle_aux_hidden_state_layer_ids",
    "aux_hidden_state_layer_ids",
    "target_layer_ids",
    "dspark_target_layer_ids",
)
_MOST_PADDING = 1024  # Of a vocabulary.
_USE_ITS_OWN = "Use a draft that was trained for this target."


def has_mtp_layers(target: TargetSpec) -> bool:
    """Each family has its own key for their number."""
    return any(value for key, value in target.config.items() if "mtp" in key or "nextn" in key)


def detect_method(draft: Mapping[str, Any]) -> str | None:
    """For a config that names none. None for DFlash, and for an ordinary language model."""
    names = f"{draft.get('speculators_model_type')} {draft.get('architectures')}".lower()
    if "dflash" in names and "dspark" not in names:
        return None
    marks = {"eagle3": "eagle3", "eagle": "eagle", "dspark": "dspark", "assistant": "mtp"}
    return next((method for mark, method in marks.items() if mark in names), None)


def check_wrapped_pair(
    method: str, draft: Mapping[str, Any] | None, target: TargetSpec
) -> list[Finding]:
    """`draft` is its config, or None if its weights are in the target's checkpoint."""
    if draft is not None:
        return list(_check_sizes(method, _flattened(draft), target))
    if method == "mtp" and not has_mtp_layers(target):
        message = 'The method is "mtp", but the target\'s config states no MTP layers.'
        fix = "Give a draft of another kind; `dflash-plugin doctor TARGET` lists those on offer."
        return [Finding("error", "mtp", message, fix)]
    return []


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = dict(config)
    for section in (config.get(name) for name in _SECTIONS):
        keys |= {k: v for k, v in section.items() if v} if isinstance(section, Mapping) else {}
    return keys


def _check_sizes(method: str, draft: dict[str, Any], target: TargetSpec) -> Iterator[Finding]:
    vocab_size = draft.get("vocab_size")
    if isinstance(vocab_size, int) and vocab_size != target.vocab_size:
        message = f"The draft's vocab_size is {vocab_size}, and the target's {target.vocab_size}."
        if method == "draft_model":
            yield Finding("error", "vocabulary", message, "Use a model with the same tokenizer.")
        elif abs(vocab_size - target.vocab_size) > _MOST_PADDING:
            yield Finding("warning", "vocabulary", message, _USE_ITS_OWN)
    if method == "draft_model":
        return

    sizes = [value for key, value in draft.items() if key.endswith(("hidden_size", "dim"))]
    expected = draft.get("target_hidden_size")
    readable = (target.hidden_size, target.hidden_size * target.streams)
    if "hidden_size" in draft and not any(
        x in readable for x in ([expected] if expected else sizes)
    ):
        message = (
            f"The draft reads hidden states of size {expected or draft['hidden_size']}, and the "
            f"target's have {target.hidden_size}."
        )
        yield Finding("error", "hidden_size", message, _USE_ITS_OWN)
    for key in _LAYER_KEYS:
        layers = draft.get(key) if isinstance(draft.get(key), list) else []
        if any(isinstance(layer, int) and layer > target.layers for layer in layers or []):
            message = f"The draft's {key} is {layers}, and the target has {target.layers} layers."
            yield Finding("error", "taps", message, _USE_ITS_OWN)
            break
