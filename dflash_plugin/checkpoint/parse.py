"""Parses a draft's raw config, in the z-lab or the speculators layout.

It reads the JSON itself because transformers' config classes rewrite the window keys.
"""

import math
from typing import Any

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import BuiltInOnly, DraftError, OtherMethod
from dflash_plugin.checkpoint.fields import Fields
from dflash_plugin.checkpoint.spec import DFlash2, DraftSpec, Layer

MAX_WIDTH, MAX_LAYERS, MAX_TOKENS, MAX_POSITIONS = 1 << 18, 1024, 1 << 23, 1 << 25
_ARCHITECTURES = {"DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash2"}
_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh")
_LAYER_TYPES = ("full_attention", "sliding_attention")
_ROPE_KEYS = {  # Required, then optional.
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (
        ("factor",),
        ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim"),
    ),
}


def read_draft(model: str, revision: str | None = None) -> DraftSpec:
    path = source.find_config(model, revision)
    return parse_draft(source.read_json(path), str(path))


def parse_draft(raw: object, origin: str) -> DraftSpec:
    top = Fields.of(raw, origin)
    kind = _kind(top)
    # vLLM flattens a speculators config into z-lab's keys, and keeps some of the old ones.
    is_speculators = "speculators_model_type" in top and "dflash_config" not in top
    body = top.section("transformer_layer_config", required=True) if is_speculators else top
    nested = top.section("dflash_config")
    both = nested.then(top)
    _refuse_variants(top, both)

    hidden = body.integer("hidden_size", 1, MAX_WIDTH)
    heads = body.integer("num_attention_heads", 1, 4096)
    kv_heads = body.integer("num_key_value_heads", 1, heads, heads)
    if heads % kv_heads:
        body.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_size = body.integer("head_dim", 2, 4096, hidden // heads)
    if head_size % 2 or not head_size:
        body.refuse("head_dim", "a positive even number")
    vocab = body.integer("vocab_size", 2, MAX_TOKENS)
    draft_vocab = top.integer("draft_vocab_size", 1, vocab, vocab)
    if (activation := body.text("hidden_act", "silu")) not in _ACTIVATIONS:
        body.refuse("hidden_act", "one of " + ", ".join(_ACTIVATIONS))
    from_anchor = both.flag("sample_from_anchor", False)
    if top.flag("sample_from_anchor", from_anchor) != from_anchor:
        top.refuse("sample_from_anchor", "the same as dflash_config.sample_from_anchor")
    max_positions = body.integer("max_position_embeddings", 1, MAX_POSITIONS, 32768)
    softcap = both.number("final_logit_softcapping", 0, above=-math.inf)

    return DraftSpec(
        hidden_size=hidden,
        intermediate_size=body.integer("intermediate_size", 1, 4 * MAX_WIDTH),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=_layers(top, body, nested, is_speculators),
        vocab_size=vocab,
        draft_vocab_size=draft_vocab,
        block_size=both.integer("block_size", 2 - from_anchor, 256, 8 if is_speculators else 16),
        mask_id=both.integer("mask_token_id", 0, vocab - 1),
        taps=_taps(top, both, is_speculators),
        tap_width=top.integer("target_hidden_size", 1, MAX_WIDTH, hidden),
        target_layers=top.integer("num_target_layers", 1, MAX_LAYERS, None),
        rope=_rope(body, head_size, max_positions, is_speculators),
        neox=top.flag("is_neox_style", top.flag("rope_is_neox_style", True)),
        max_positions=max_positions,
        eps=body.number("rms_norm_eps", 1e-6),
        activation=activation,
        bias=body.flag("attention_bias", False),
        sinks=nested.flag("attention_sink_bias", top.flag("add_swa_attention_sink_bias", False)),
        sample_from_anchor=from_anchor,
        embedding_scale=both.number("input_embedding_scale", 1.0 if is_speculators else None),
        value_scale=nested.number("attention_value_scale", 1.0),
        logit_scale=both.number("output_multiplier", top.number("logit_scale", 1.0)),
        softcap=softcap if softcap > 0 else None,
        keeps_own_head=top.flag("has_own_lm_head", False),
        dflash2=_dflash2(both, hidden, draft_vocab) if kind == "dflash2" else None,
        quantization=top.section("quantization_config").items() or None,
    )


def _kind(top: Fields) -> str:
    names = top.texts("architectures")
    by_name = _ARCHITECTURES.get(names[0], names[0]) if names else None
    kind = top.text("speculators_model_type", by_name or "dflash" * ("dflash_config" in top))
    if kind == "dflash2" and top.items().get("no_rope_layers"):
        kind = "DFlash2RicursiveDraftModel"
    if kind not in ("dflash", "dflash2"):
        raise OtherMethod(
            f"{top.origin} describes {kind or 'no architecture'}, not DFlashDraftModel or "
            "DFlash2DraftModel. Give a DFlash draft."
        )
    return kind


def _refuse_variants(top: Fields, both: Fields) -> None:
    if both.text("attention_mode", "") == "mla":
        raise DraftError(
            f"{top.origin}: attention_mode is 'mla'. Neither this plugin nor vLLM's own DFlash "
            "serves a draft with latent attention (MLA). Use a draft with ordinary attention."
        )
    if not both.then(top.section("eagle_config")).flag("use_aux_hidden_state", True):
        raise BuiltInOnly("the draft sets use_aux_hidden_state to false")


def _taps(top: Fields, both: Fields, is_speculators: bool) -> tuple[int, ...] | None:
    """Some layouts count the embedding's output as number 0."""
    key = "aux_hidden_state_layer_ids" if is_speculators else "eagle_aux_hidden_state_layer_ids"
    if not is_speculators:
        taps = both.integers("target_layer_ids", -1, MAX_LAYERS, None)
        if taps := taps or top.section("dflash_config").integers("layer_ids", 0, MAX_LAYERS, []):
            return tuple(tap - ("target_layer_ids" not in both) for tap in taps)
    return tuple(tap - 1 for tap in top.integers(key, 0, MAX_LAYERS, [])) or None


def _layers(top: Fields, body: Fields, nested: Fields, is_speculators: bool) -> tuple[Layer, ...]:
    count = body.integer("num_hidden_layers", 1, MAX_LAYERS)
    types = body.texts("layer_types") or ["full_attention"] * count
    if len(types) != count or not set(types) <= set(_LAYER_TYPES):
        body.refuse("layer_types", f"{count} entries, each {' or '.join(_LAYER_TYPES)}")
    listed = [kind == "sliding_attention" for kind in types]
    slides = [True] * count if nested.flag("use_swa", False) and not any(listed) else listed
    window = None
    if any(slides):
        window = nested.integer("swa_window_size", 1, MAX_POSITIONS, None)
        window = window or body.integer("sliding_window", 1, MAX_POSITIONS)
    if is_speculators:  # Its trainer keeps full layers two-sided, whatever this flag says.
        forced = False if top.flag("sliding_window_non_causal", False) else None
    else:
        forced = top.flag("is_causal", nested.flag("causal", None))
    return tuple(
        Layer(window if slide else None, is_listed if forced is None else forced)
        for slide, is_listed in zip(slides, listed, strict=True)
    )


def _rope(body: Fields, head_size: int, max_positions: int, is_speculators: bool) -> dict[str, Any]:
    fields = body.section("rope_parameters").then(body.section("rope_scaling"))
    if keyed := [kind for kind in _LAYER_TYPES if kind in fields]:
        fields = fields.section(keyed[-1])
    kind = fields.text("rope_type", fields.text("type", "default"))
    if kind not in _ROPE_KEYS:
        raise BuiltInOnly(f"the draft's rope_type is {kind!r}")
    rope = {"rope_type": kind, "rope_theta": fields.then(body).number("rope_theta", 1e6, above=1)}
    required, optional = _ROPE_KEYS[kind]
    rope |= {key: fields.number(key) for key in required}
    rope |= {key: fields.number(key, above=-1) for key in optional if key in fields}
    if kind in ("yarn", "llama3"):
        key = "original_max_position_embeddings"
        rope[key] = fields.then(body).integer(key, 1, MAX_POSITIONS, max_positions)
    positions = rope.get("original_max_position_embeddings", max_positions)
    if positions * rope.get("factor", 1) > MAX_POSITIONS:
        fields.refuse("factor", f"small enough to give at most {MAX_POSITIONS} positions")
    if kind == "yarn" and not fields.flag("truncate", True):
        rope["truncate"] = False
    # The speculators trainer rotates whole heads, even where its config says otherwise.
    share = 1 if is_speculators else fields.then(body).number("partial_rotary_factor", 1)
    if share != 1:
        if share > 1 or int(head_size * share) % 2 or head_size * share < 2:
            fields.then(body).refuse("partial_rotary_factor", "a share that is an even width")
        rope["partial_rotary_factor"] = share
    return rope


def _dflash2(both: Fields, hidden: int, draft_vocab: int) -> DFlash2:
    group = both.integer("conv_group_size", 1, hidden)
    if hidden % group:
        both.refuse("conv_group_size", f"a divisor of hidden_size ({hidden})")
    return DFlash2(
        conv_kernel_size=both.integer("conv_kernel_size", 1, 64),
        conv_group_size=group,
        selector_rank=both.integer("selector_rank", 1, MAX_WIDTH),
        selector_top_k=both.integer("selector_top_k", 1, min(draft_vocab, 256)),
    )
