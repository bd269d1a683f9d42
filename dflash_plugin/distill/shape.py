"""The architecture of the draft to train."""

import math
from dataclasses import replace
from typing import Any

from dflash_plugin.checkpoint.errors import BuiltinOnly, DraftError
from dflash_plugin.checkpoint.pair import check_pair
from dflash_plugin.checkpoint.parse import parse_draft, read_draft
from dflash_plugin.checkpoint.spec import DFlash2, DraftSpec, Layer, MLASizes
from dflash_plugin.checkpoint.target import TargetSpec, fit_to_target
from dflash_plugin.distill.errors import DistillError, SettingsError
from dflash_plugin.distill.settings import Settings

_LARGE = 2048  # A target this wide gets the published drafts' block and heads.
_AUX_LAYERS = 5
_KEYS = (
    "num_hidden_layers",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "attention_bias",
    "rope_parameters",
    "is_causal",
    "layer_types",
    "sliding_window",
    "block_size",
    "target_layer_ids",
    "mask_token_id",
    "sample_from_anchor",
    "attention_mode",
)
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_GQA_KEYS = ("num_key_value_heads", "head_dim")
_MLA_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def _default(target: TargetSpec, text: Any, mask_id: int, dflash2: bool) -> DraftSpec:
    width, is_large = target.hidden_size, target.hidden_size >= _LARGE
    head_size = 128 if is_large else min(64, width // 8 * 2)
    heads = width // head_size
    aux_layer_ids = {round(i * (target.layers - 2) / (_AUX_LAYERS - 1)) for i in range(_AUX_LAYERS)}
    return DraftSpec(
        hidden_size=width,
        intermediate_size=2 * width if is_large else width,
        heads=heads,
        kv_heads=math.gcd(heads, getattr(text, "num_key_value_heads", None) or heads),
        head_size=head_size,
        layers=(Layer(None, True),) * (6 if dflash2 else 5 if is_large else 3),
        vocab_size=target.vocab_size,
        draft_vocab_size=target.vocab_size,
        block_size=16 if is_large else 8,
        mask_id=mask_id,
        aux_layer_ids=tuple(sorted(aux_layer_ids)),
        aux_hidden_size=width,
        target_layers=target.layers,
        rope={"rope_type": "default", "rope_theta": 1e12},  # Most of a head hardly rotates.
        bias=dflash2,  # For heads that attend by position alone.
        max_positions=getattr(text, "max_position_embeddings", None) or 32768,
        dflash2=DFlash2(2, math.gcd(width, 64), 64 if is_large else 16, 16) if dflash2 else None,
    )


def _with_mla(spec: DraftSpec) -> DraftSpec:
    """A GPU's MLA kernels take only DeepSeek-V3's sizes, which the published drafts also have."""
    latent = MLASizes(
        q_lora_rank=1536 if spec.hidden_size >= _LARGE else None,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        v_head_dim=128,
    )
    return replace(spec, mla=latent, head_size=64, kv_heads=spec.heads, neox=False, bias=False)


def _check_keys(spec: DraftSpec, changes: dict[str, Any]) -> None:
    keys: tuple[str, ...] = _KEYS
    if spec.dflash2:
        keys += _DFLASH2_KEYS
    if spec.mla:
        keys = (*(key for key in keys if key not in _GQA_KEYS), *_MLA_KEYS)
    unknown = min(set(changes) - set(keys), default=None)
    if unknown is None:
        return
    message = f"--draft-config has {unknown!r}. It takes {', '.join(keys)}."
    if unknown in _DFLASH2_KEYS:
        message += " That one needs --kind dflash2."
    elif unknown in _MLA_KEYS:
        message += ' That one needs "attention_mode": "mla".'
    raise SettingsError(message)


def _changed(spec: DraftSpec, changes: dict[str, Any]) -> DraftSpec:
    mode = str(changes.get("attention_mode", "gqa")).lower()
    if mode not in ("gqa", "mha", "mla"):
        raise SettingsError(f'--draft-config: attention_mode is {mode!r}; use "gqa" or "mla".')
    if mode == "mla":
        spec = _with_mla(spec)
    _check_keys(spec, changes)
    config = spec.to_config()
    del config["layer_types"]
    nested = {
        key: value for key, value in config.pop("dflash_config").items() if key not in changes
    }
    try:
        return parse_draft(config | changes | {"dflash_config": nested}, "--draft-config")
    except BuiltinOnly:
        raise
    except DraftError as error:
        raise SettingsError(str(error)) from None


def draft_spec(settings: Settings, config: Any, mask_id: int) -> DraftSpec:
    """`config` is the target's, from transformers."""
    text = config.get_text_config()
    target = TargetSpec(
        text.model_type, text.hidden_size, text.num_hidden_layers, text.vocab_size, None
    )
    try:
        if settings.init:
            spec = read_draft(settings.init)
        else:
            spec = _changed(
                _default(target, text, mask_id, settings.kind != "dflash"), settings.draft_config
            )
    except BuiltinOnly as why:
        raise DistillError(f"The draft cannot be trained here, because {why}.") from None
    if errors := [finding for finding in check_pair(spec, target) if finding.level == "error"]:
        raise DistillError(" ".join(map(str, errors)))
    return fit_to_target(spec, target)
