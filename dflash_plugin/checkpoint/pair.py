"""The pair check: whether a draft fits a target, judged from their configs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.target import TargetSpec, fit_to_target

_OTHER_DRAFT = "Use a draft that was trained for this target."


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    check: str
    message: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()


def check_pair(
    draft: DraftSpec, target: TargetSpec, depth: int | None = None, tensor_parallel: int = 1
) -> list[Finding]:
    """Everything that is wrong or doubtful. `depth` is `num_speculative_tokens`."""
    return [
        *_sizes(draft, target),
        *_taps(draft, target),
        *_settings(draft, target, depth, tensor_parallel),
    ]


def _sizes(draft: DraftSpec, target: TargetSpec) -> Iterator[Finding]:
    def differs(check: str, name: str, ours: int, theirs: int) -> Finding:
        message = f"The draft's {name} is {ours} and the target's is {theirs}."
        return Finding("error", check, message, _OTHER_DRAFT)

    if target.streams > 1 and draft.tap_width == target.streams * target.hidden_size:
        yield Finding(
            "error",
            "hidden_size",
            f"The draft reads all {target.streams} residual streams at each tap "
            f"({draft.tap_width} values), but vLLM hands out only their mean "
            f"({target.hidden_size} values), from which they cannot be recovered.",
            "Use a draft that was trained on the mean, or another speculative method.",
        )
    elif draft.tap_width != target.hidden_size:
        yield differs("hidden_size", "hidden size", draft.tap_width, target.hidden_size)
    if draft.vocab_size != target.vocab_size:
        yield differs("vocabulary", "vocabulary size", draft.vocab_size, target.vocab_size)
    if draft.mask_id >= target.vocab_size:
        message = f"mask_token_id {draft.mask_id} is outside the target's {target.vocab_size} ids."
        yield Finding("error", "mask_token_id", message, _OTHER_DRAFT)
    if draft.target_layers not in (None, target.layers):
        message = f"The draft is for {draft.target_layers} layers; the target has {target.layers}."
        yield Finding("error", "depth", message, f"{_OTHER_DRAFT} Or correct num_target_layers.")


def _taps(draft: DraftSpec, target: TargetSpec) -> Iterator[Finding]:
    taps = list(fit_to_target(draft, target).taps or ())
    if draft.taps is None:
        message = f"The draft lists no taps, so the authors' default is used: {taps}."
        yield Finding(
            "warning", "taps", message, "Set dflash_config.target_layer_ids if it differs."
        )
    if beyond := [tap for tap in taps if not -1 <= tap < target.layers]:
        message = f"The draft taps layer {beyond[0]}, but the target has {target.layers} layers."
        yield Finding("error", "taps", message, _OTHER_DRAFT)


def _settings(
    draft: DraftSpec, target: TargetSpec, depth: int | None, ranks: int
) -> Iterator[Finding]:
    if depth is not None and depth > draft.trained_depth:
        message = (
            f"num_speculative_tokens is {depth}, but the draft was trained for "
            f"{draft.trained_depth}; a larger block lowers acceptance."
        )
        yield Finding("warning", "block", message, f"Set it to {draft.trained_depth} or less.")
    if target.dtype == "float16":
        outcome = "can overflow in" if draft.quantization else "is computed in bfloat16, not"
        message = f"The draft {outcome} float16, whose range is too small for it."
        yield Finding(
            "warning", "dtype", message, "Pass --dtype bfloat16 to use one type for both."
        )
    if draft.heads % ranks or max(draft.kv_heads, ranks) % min(draft.kv_heads, ranks):
        message = (
            f"The draft's {draft.heads} heads and {draft.kv_heads} KV heads cannot be shared "
            f"among {ranks} ranks."
        )
        yield Finding("error", "tensor_parallel", message, "Change --tensor-parallel-size.")
