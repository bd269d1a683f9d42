"""Parses a draft's raw config, in the z-lab or the speculators layout.

It reads the JSON itself because transformers' config classes rewrite the window keys.
"""

import reprlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_plugin.checkpoint import architectures, source
from dflash_plugin.checkpoint.architectures import BUILTIN_ALIASES, DFLASH, DFLASH2
from dflash_plugin.checkpoint.errors import BuiltinOnly
from dflash_plugin.checkpoint.fields import refuse
from dflash_plugin.checkpoint.rope import OUR_TYPES, read_rope, rope_parameters, rotated_share
from dflash_plugin.checkpoint.schema import MLAKeys, TopLevel, Transformer
from dflash_plugin.checkpoint.spec import DFlash2, DraftSpec, Layer, MLASizes
from dflash_plugin.checkpoint.tensors import with_stored_head_size
from dflash_plugin.checkpoint.unknown_keys import find_doubtful

_FULL, _SLIDING = "full_attention", "sliding_attention"
_MAX_WINDOW = (1 << 31) - 1
_DFLASH2_KEYS = ("conv_group_size", "conv_kernel_size", "selector_rank", "selector_top_k")
# What vLLM and transformers fill in for a `model_type`, where a key is left out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 128, "vocab_size": 151936, "max_window_layers": 28},
    "muse_glimmer_assistant": {
        "hidden_size": 6656,
        "intermediate_size": 19968,
        "num_hidden_layers": 5,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "sliding_window": 2048,
        "vocab_size": 202048,
        "mask_token_id": 201818,
        "target_layer_ids": [1, 13, 25, 37, 49],
    },
}


@dataclass(frozen=True)
class ParsedConfig:
    spec: DraftSpec
    ignored: list[str]  # Keys that may change the draft's function, with their values.
    unread: dict[str, Any]  # Those that we do not know, by their dotted names in the z-lab layout.
    model_type: str | None
    projector_type: str | None  # Some trainers name a head on top of the draft here.
    uses_aux_layers: bool  # Or it reads the target's last hidden state.

    @property
    def builtin_reason(self) -> str | None:
        """Why only vLLM's own DFlash could serve it."""
        if not self.uses_aux_layers:
            return "the draft sets use_aux_hidden_state to false"
        if (kind := self.spec.rope["rope_type"]) not in OUR_TYPES:
            return f"the draft's rope_type is {kind!r}"
        return None


def read_draft(model: str, revision: str | None = None) -> DraftSpec:
    return read_parsed(model, revision).spec


def read_parsed(model: str, revision: str | None = None) -> ParsedConfig:
    path = source.find_config(model, revision)
    return _parse_ours(read_config(path), str(path))


def read_config(path: Path) -> object:
    raw = source.read_json(path)
    return with_stored_head_size(raw, path.parent) if path.name == source.CONFIG else raw


def parse_draft(raw: object, origin: str) -> DraftSpec:
    """A draft that our own model computes."""
    return _parse_ours(raw, origin).spec


def _parse_ours(raw: object, origin: str) -> ParsedConfig:
    architecture = architectures.architecture_of(raw, origin)
    if architecture not in (DFLASH, DFLASH2):
        raise architectures.other_method(architecture, origin)
    parsed = parse_config(raw, origin, architecture)
    if parsed.builtin_reason:
        raise BuiltinOnly(parsed.builtin_reason)
    return parsed


def parse_config(raw: Any, origin: str, architecture: str) -> ParsedConfig:
    is_dflash2 = BUILTIN_ALIASES.get(architecture, architecture) == DFLASH2
    return _Parser(raw, origin, is_dflash2).parse()


class _Parser:
    def __init__(self, raw: dict[str, Any], origin: str, is_dflash2: bool) -> None:
        self._origin = origin
        self._is_dflash2 = is_dflash2
        raw = _with_defaults(raw)
        self._top = TopLevel.read(raw, origin)
        self._nested = self._top.dflash_config
        self._method = self._top.method()
        # vLLM flattens a speculators config into z-lab's keys, and keeps some of the old ones.
        is_flattened = bool(raw.get("dflash_config") and raw.get("hidden_size"))
        self._is_speculators = bool(self._top.speculators_model_type) and not is_flattened
        self._prefix = "transformer_layer_config." if self._is_speculators else ""
        body = (self._top.transformer_layer_config or {}) if self._is_speculators else raw
        self._body = Transformer.read(_with_defaults(body), origin, self._prefix)
        self._latent: MLAKeys | None = None
        if self._method.attention_mode == "mla":
            self._latent = MLAKeys.read(body, origin, self._prefix)
        self._ignored: list[str] = []
        self._unread: dict[str, Any] = {}

    def parse(self) -> ParsedConfig:
        spec = self._spec()
        if self._latent:
            spec = self._with_mla(spec, self._latent)
        self._note_unknown_keys(spec)
        return ParsedConfig(
            spec=spec,
            ignored=self._ignored,
            unread=self._unread,
            model_type="speculators" if self._is_speculators else self._body.model_type,
            projector_type=self._method.projector_type,
            uses_aux_layers=self._method.use_aux_hidden_state,
        )

    def _spec(self) -> DraftSpec:
        top, body, nested, method = self._top, self._body, self._nested, self._method
        head_size, aux_layer_ids = self._head_size(), self._aux_layer_ids()
        from_anchor = self._sample_from_anchor()
        softcap = method.final_logit_softcapping or 0.0
        sinks = nested.attention_sink_bias
        return DraftSpec(
            hidden_size=body.hidden_size,
            intermediate_size=body.intermediate_size,
            heads=body.num_attention_heads,
            kv_heads=self._kv_heads(),
            head_size=head_size,
            layers=self._layers(),
            vocab_size=body.vocab_size,
            draft_vocab_size=top.draft_vocab_size or body.vocab_size,
            block_size=self._block_size(from_anchor),
            mask_id=self._required("mask_token_id"),
            aux_layer_ids=aux_layer_ids,
            aux_hidden_size=top.target_hidden_size or body.hidden_size,
            target_layers=self._target_layers(aux_layer_ids),
            rope=self._rope(head_size),
            neox=body.is_neox_style,
            max_positions=body.max_position_embeddings,
            eps=body.rms_norm_eps,
            activation=body.hidden_act,
            bias=body.attention_bias,
            sinks=body.add_swa_attention_sink_bias if sinks is None else sinks,
            sample_from_anchor=from_anchor,
            embedding_scale=method.input_embedding_scale or (1.0 if self._is_speculators else None),
            value_scale=nested.attention_value_scale,
            logit_scale=method.output_multiplier or body.logit_scale,
            softcap=softcap if softcap > 0 else None,
            keeps_own_head=top.has_own_lm_head,
            dflash2=self._dflash2() if self._is_dflash2 else None,
            quantization=top.quantization_config or None,
            aux_stream=method.aux_hidden_stream,
        )

    def _required(self, key: str) -> int:
        if (value := getattr(self._method, key)) is None:
            place = "" if self._is_speculators else "dflash_config."
            refuse(self._origin, place + key, None, "set as it was in training")
        return value

    def _with_mla(self, spec: DraftSpec, keys: MLAKeys) -> DraftSpec:
        of_ordinary_attention = {
            "attention_sink_bias": spec.sinks or None,
            "attention_value_scale": None if spec.value_scale == 1 else spec.value_scale,
            "partial_rotary_factor": spec.rope.get("partial_rotary_factor"),
        }
        for key, value in of_ordinary_attention.items():
            if value is not None:
                refuse(self._origin, key, value, "left out, since attention_mode is 'mla'")
        latent = MLASizes(
            q_lora_rank=keys.q_lora_rank,
            kv_lora_rank=keys.kv_lora_rank,
            qk_nope_head_dim=keys.qk_nope_head_dim,
            v_head_dim=keys.v_head_dim,
        )
        return replace(spec, mla=latent, neox=not keys.rope_interleave)

    def _kv_heads(self) -> int:
        heads = self._body.num_attention_heads
        if self._latent:
            return heads
        kv_heads = self._body.num_key_value_heads or heads
        if heads % kv_heads:
            wanted = f"a divisor of num_attention_heads ({heads})"
            refuse(self._origin, f"{self._prefix}num_key_value_heads", kv_heads, wanted)
        return kv_heads

    def _head_size(self) -> int:
        if self._latent:
            return self._latent.qk_rope_head_dim
        size = self._body.head_dim or self._body.hidden_size // self._body.num_attention_heads
        if size % 2 or not size:
            refuse(self._origin, f"{self._prefix}head_dim", size, "a positive even number")
        return size

    def _sample_from_anchor(self) -> bool:
        chosen, stated = bool(self._method.sample_from_anchor), self._top.sample_from_anchor
        if stated not in (None, chosen):
            wanted = "the same as dflash_config.sample_from_anchor"
            refuse(self._origin, "sample_from_anchor", stated, wanted)
        return chosen

    def _block_size(self, from_anchor: bool) -> int:
        size = self._method.block_size or (8 if self._is_speculators else 16)
        if size == 1 and not from_anchor:
            refuse(self._origin, "block_size", size, "at least 2, since it counts the anchor")
        return size

    def _aux_layer_ids(self) -> tuple[int, ...] | None:
        top = self._top
        if self._is_speculators:
            return _unshifted(top.aux_hidden_state_layer_ids)
        listed = tuple(self._method.target_layer_ids or ())
        vllms = _unshifted(top.eagle_aux_hidden_state_layer_ids)
        if listed and vllms and set(listed) != set(vllms):  # vLLM's DFlash follows the second.
            self._ignored.append("target_layer_ids (eagle_aux_hidden_state_layer_ids differs)")
            return vllms
        others = self._nested.layer_ids or top.eagle_config.layer_ids
        return listed or vllms or _unshifted(others or top.aux_hidden_state_layer_ids)

    def _target_layers(self, aux_layer_ids: tuple[int, ...] | None) -> int | None:
        """TorchSpec counts the aux layers in `num_target_layers`, and has another key for this."""
        if self._top.target_num_hidden_layers:
            return self._top.target_num_hidden_layers
        count = self._method.num_target_layers
        counts_aux_layers = (
            aux_layer_ids is not None
            and count == len(aux_layer_ids)
            and max(aux_layer_ids) >= len(aux_layer_ids)
        )
        return None if counts_aux_layers else count

    def _layer_types(self) -> list[str]:
        body, count = self._body, self._body.num_hidden_layers
        if not body.layer_types:
            first = body.max_window_layers
            if not (body.use_sliding_window and body.sliding_window) or first is None:
                first = count
            return [_FULL if index < first else _SLIDING for index in range(count)]
        if len(body.layer_types) != count:
            wanted = f"{count} entries, each {_FULL} or {_SLIDING}"
            refuse(self._origin, f"{self._prefix}layer_types", body.layer_types, wanted)
        for kind in sorted(set(body.layer_types) - {_FULL, _SLIDING}):
            self._ignored.append(f"{self._prefix}layer_types ({kind!r}, taken as {_FULL})")
        return body.layer_types

    def _window(self) -> int:
        window = self._nested.swa_window_size or self._body.sliding_window
        if window is None or not 1 <= window <= _MAX_WINDOW:
            wanted = f"from 1 to {_MAX_WINDOW}, since a layer slides"
            refuse(self._origin, f"{self._prefix}sliding_window", window, wanted)
        return window

    def _layers(self) -> tuple[Layer, ...]:
        top = self._top
        listed = [kind == _SLIDING for kind in self._layer_types()]
        all_slide = self._nested.use_swa and not any(listed)
        if self._is_speculators:  # Its trainer keeps full layers two-sided, whatever this says.
            forced = False if top.sliding_window_non_causal else None
        else:
            forced = self._nested.causal if top.is_causal is None else top.is_causal
        if self._nested.causal_head:
            forced = True
        return tuple(
            Layer(
                window=self._window() if is_listed or all_slide else None,
                causal=is_listed if forced is None else forced,
            )
            for is_listed in listed
        )

    def _rope(self, head_size: int) -> dict[str, Any]:
        rope, prefix = read_rope(self._body, self._origin, self._prefix)
        parameters = rope_parameters(rope, self._body, self._origin, prefix)
        if parameters["rope_type"] in OUR_TYPES:
            self._note_doubtful(rope.other_keys, prefix, "rope_parameters.")
        # The speculators trainer rotates whole heads, even where its config says otherwise.
        if not self._is_speculators:
            share = rotated_share(rope, self._body, head_size, self._origin)
            if share != 1:
                parameters["partial_rotary_factor"] = share
        return parameters

    def _dflash2(self) -> DFlash2:
        sizes = DFlash2(**{key: self._required(key) for key in _DFLASH2_KEYS})
        hidden = self._body.hidden_size
        if hidden % sizes.conv_group_size:
            wanted = f"a divisor of hidden_size ({hidden})"
            refuse(self._origin, "conv_group_size", sizes.conv_group_size, wanted)
        tokens = self._top.draft_vocab_size or self._body.vocab_size
        if sizes.selector_top_k > tokens:
            wanted = f"at most the vocabulary's size ({tokens})"
            refuse(self._origin, "selector_top_k", sizes.selector_top_k, wanted)
        return sizes

    def _note_unknown_keys(self, spec: DraftSpec) -> None:
        top, body = dict(self._top.other_keys), dict(self._body.other_keys)
        if not self._is_speculators:  # The two have read the same level.
            top, body = {}, {key: value for key, value in body.items() if key in top}
        if spec.mla:
            body = {key: body[key] for key in body if key not in MLAKeys.model_fields}
        elif body.get("v_head_dim") == spec.head_size:
            del body["v_head_dim"]
        if body.get("hc_mult") == spec.aux_hidden_size / spec.hidden_size:  # It repeats that width.
            self._unread["hc_mult"] = body.pop("hc_mult")
        if not self._is_dflash2:
            top |= self._method.model_dump(include=set(_DFLASH2_KEYS), exclude_none=True)
        if self._method.attention_mode not in (None, "gqa", "mha", "mla"):
            top["attention_mode"] = self._method.attention_mode
        self._note_doubtful(top, "", "")
        self._note_doubtful(body, self._prefix, "")
        self._note_doubtful(self._nested.other_keys, "dflash_config.", "dflash_config.")
        self._note_doubtful(self._top.eagle_config.other_keys, "eagle_config.", "eagle_config.")
        if self._method.projector_type:
            self._unread["dflash_config.projector_type"] = self._method.projector_type

    def _note_doubtful(self, keys: dict[str, Any], prefix: str, z_lab_prefix: str) -> None:
        doubtful = find_doubtful(keys)
        self._ignored += [f"{prefix}{key} ({reprlib.repr(x)})" for key, x in doubtful.items()]
        self._unread |= {z_lab_prefix + key: value for key, value in doubtful.items()}


def _with_defaults(raw: dict[str, Any]) -> dict[str, Any]:
    return _DEFAULTS.get(str(raw.get("model_type")), {}) | raw


def _unshifted(aux_layer_ids: list[int] | None) -> tuple[int, ...] | None:
    """Some keys count the embedding's output as number 0."""
    return tuple(layer_id - 1 for layer_id in aux_layer_ids) if aux_layer_ids else None
