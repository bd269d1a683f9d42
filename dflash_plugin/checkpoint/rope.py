"""Gathers a draft's rotary settings from the places where configs keep them."""

from typing import Any

from dflash_plugin.checkpoint.fields import refuse
from dflash_plugin.checkpoint.schema import Rope, Transformer

OUR_TYPES = {  # The keys that each requires, then those that it may have.
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (
        ("factor",),
        ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim"),
    ),
}
_BUILTIN_TYPES = (
    "deepseek_llama_scaling",
    "deepseek_yarn",
    "dynamic",
    "longrope",
    "ntk",
    "proportional",
    "su",
)
_DEFAULT_THETA = 1e4  # That of transformers' config classes, which vLLM and the authors use.


def read_rope(body: Transformer, origin: str, prefix: str) -> tuple[Rope, str]:
    """The section and its place. As in transformers, `rope_scaling` has the last word."""
    prefix += "rope_scaling." if body.rope_scaling else "rope_parameters."
    raw = dict(body.rope_parameters)
    if body.rope_scaling.get("type"):
        raw.pop("rope_type", None)
    raw |= {key: value for key, value in body.rope_scaling.items() if value is not None}
    for layer_type in ("sliding_attention", "full_attention"):
        if raw.get(layer_type) is not None:
            prefix += f"{layer_type}."
            return Rope.read(raw[layer_type], origin, prefix), prefix
    return Rope.read(raw, origin, prefix), prefix


def rope_parameters(rope: Rope, body: Transformer, origin: str, prefix: str) -> dict[str, Any]:
    """As transformers' `rope_parameters`, less the share of a head that rotates."""
    kind = "default" if rope.rope_type == "mrope" else rope.rope_type  # A draft has one axis.
    if kind not in (*OUR_TYPES, *_BUILTIN_TYPES):
        wanted = "one of " + ", ".join((*OUR_TYPES, *_BUILTIN_TYPES))
        refuse(origin, f"{prefix}rope_type", kind, wanted)
    theta = rope.rope_theta or body.rope_theta or _DEFAULT_THETA
    parameters: dict[str, Any] = {"rope_type": kind, "rope_theta": theta}
    required, optional = OUR_TYPES.get(kind, ((), ()))
    for key in (*required, *optional):
        if (value := getattr(rope, key)) is not None:
            parameters[key] = value
        elif key in required:
            refuse(origin, prefix + key, None, f"set for rope_type {kind!r}")
    if kind in ("yarn", "llama3"):
        parameters["original_max_position_embeddings"] = (
            rope.original_max_position_embeddings
            or body.original_max_position_embeddings
            or body.max_position_embeddings
        )
    if kind == "yarn" and not rope.truncate:
        parameters["truncate"] = False
    return parameters


def rotated_share(rope: Rope, body: Transformer, head_size: int, origin: str) -> float:
    key, given = "partial_rotary_factor", rope.partial_rotary_factor or body.partial_rotary_factor
    share = given or 1.0
    if rope.rope_dim:
        key, given, share = "rope_dim", rope.rope_dim, rope.rope_dim / head_size
    width = int(head_size * share)
    if width % 2 or not 2 <= width <= head_size:
        refuse(origin, key, given, f"such that an even number of a head's {head_size} values turn")
    return share
