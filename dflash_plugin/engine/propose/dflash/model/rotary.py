"""The draft's rotary table, as long as the engine's texts and not as its config's limit."""

import math

import torch
from transformers import Qwen3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding, get_rope

from dflash_plugin.checkpoint.spec import DraftSpec


def make_rotary(spec: DraftSpec, positions: int) -> RotaryEmbedding:
    if spec.rope["rope_type"] == "yarn":
        return _yarn(spec, positions)
    if spec.rope["rope_type"] == "linear":  # vLLM multiplies the length by the factor.
        positions = math.ceil(positions / spec.rope["factor"])
    return get_rope(spec.head_size, positions, spec.neox, dict(spec.rope))


def _yarn(spec: DraftSpec, positions: int) -> RotaryEmbedding:
    """vLLM's YaRN layer takes its length from the keys that set its frequencies."""
    rope = dict(spec.rope)
    width = int(spec.head_size * rope.pop("partial_rotary_factor", 1))
    config = Qwen3Config(
        head_dim=width,
        rope_parameters=rope,
        max_position_embeddings=int(rope["original_max_position_embeddings"] * rope["factor"]),
    )
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["yarn"](config)
    layer = RotaryEmbedding(
        spec.head_size, width, positions, rope["rope_theta"], spec.neox, torch.get_default_dtype()
    )
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    layer.cos_sin_cache.copy_(torch.cat([angles.cos(), angles.sin()], 1) * amplitude)
    return layer
