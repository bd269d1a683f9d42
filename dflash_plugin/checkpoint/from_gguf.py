"""Reads a draft in llama.cpp's GGUF layout."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.parse import parse_draft
from dflash_plugin.checkpoint.stored import StoredDraft
from dflash_plugin.checkpoint.tensors import TensorCheck

_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
}
_NESTED_KEYS = {
    "attention.value_scale": "attention_value_scale",
    "logit_scale": "output_multiplier",
    "embedding_scale": "input_embedding_scale",
    **{key: key for key in ("block_size", "final_logit_softcapping", "sample_from_anchor")},
    **{
        key: key
        for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    },
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_READ = {
    *_KEYS,
    *_NESTED_KEYS,
    *_ROPE_KEYS,
    *("vocab_size", "target_layers", "rope.dimension_count", "attention.sliding_window_pattern"),
    "attention.value_length",  # The tensors' shapes are checked against the key's length.
}
_NAMES = {  # Each is applied in turn.
    r"^enc\.output_norm": "hidden_norm",
    r"^output_norm": "norm",
    r"^output\.": "lm_head.",
    r"^token_embd": "embed_tokens",
    r"^selector_hidden": "candidate_selector.hidden_projection",
    r"^selector_(\w+)\.weight": r"candidate_selector.\1_codebook",
    r"^blk\.": "layers.",
    r"\.attn_norm": ".input_layernorm",
    r"\.ffn_norm": ".post_attention_layernorm",
    r"\.attn_([qk])_norm": r".self_attn.\1_norm",
    r"\.attn_([qkvo])(utput)?\.": r".self_attn.\1_proj.",
    r"\.attn_sinks\.weight": ".self_attn.attention_sink_bias",
    r"\.ffn_(gate|up|down)": r".mlp.\1_proj",
    r"\.attn_conv": ".attention_conv",
    r"\.ffn_conv": ".mlp_conv",
    r"_conv_base": "_conv.base_kernel",
    r"_conv_proj": "_conv.kernel_projection",
}


def read_gguf(path: Path) -> StoredDraft:
    try:
        reader = gguf.GGUFReader(path)
    except (OSError, ValueError, IndexError, KeyError, OverflowError) as error:
        raise DraftError(f"{path} is truncated or is not GGUF ({error}). Fetch it again.") from None
    values = {k: field.contents() for k, field in reader.fields.items() if k.startswith("dflash.")}
    _check_dialect(path, reader, values)
    tensors = {_renamed(tensor.name): _decoded(path, tensor) for tensor in reader.tensors}
    if (scale := tensors.pop("fc.scale", None)) is not None and "fc.weight" in tensors:
        tensors["fc.weight"] = tensors["fc.weight"].float() * scale.reshape(-1, 1)
    if "d2t" in tensors:  # It holds ids here, and offsets elsewhere.
        tensors["d2t"] = tensors["d2t"].long() - torch.arange(len(tensors["d2t"]))
    values = {key.removeprefix("dflash."): value for key, value in values.items()}
    spec = parse_draft(_config(path, reader, values, tensors), str(path))
    check = TensorCheck(spec, str(path))
    for name, tensor in tensors.items():
        check.add(name, tuple(tensor.shape))
    check.finish()
    unread = {key: value for key, value in values.items() if key not in _READ}
    return StoredDraft(spec, tensors, unread={f"gguf.{key}": x for key, x in unread.items()})


def _check_dialect(path: Path, reader: gguf.GGUFReader, values: dict[str, Any]) -> None:
    field = reader.get_field("general.architecture")
    if (architecture := field and field.contents()) != "dflash":
        fault = f"general.architecture is {architecture!r}, not 'dflash'"
    elif any(tensor.name == "markov_w1.weight" for tensor in reader.tensors):
        fault = "it has markov_w1.weight, so it is a DSpark draft"
    elif not isinstance(values.get("dflash.target_layers"), list):
        fault = "it lacks dflash.target_layers, and forks number their layers in other ways"
    else:
        return
    raise DraftError(f"{path}: {fault}. Use a DFlash draft converted by llama.cpp itself.")


def _renamed(name: str) -> str:
    for pattern, replacement in _NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _decoded(path: Path, tensor: gguf.ReaderTensor) -> torch.Tensor:
    """Plain tensors keep their type. Quantized ones have float16 scales, so they take that."""
    if tensor.data.dtype != np.uint8:
        return torch.from_numpy(tensor.data.copy())
    try:
        values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
    except NotImplementedError:
        fault = f"{tensor.name} is {tensor.tensor_type.name}, which the gguf package cannot read"
        raise DraftError(f"{path}: {fault}. Use a Q8_0 or F16 file.") from None
    return values.bfloat16() if tensor.tensor_type.name == "BF16" else values.half()


def _config(
    path: Path, reader: gguf.GGUFReader, values: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> dict[str, Any]:
    def translated(keys: dict[str, str]) -> dict[str, Any]:
        return {ours: values[theirs] for theirs, ours in keys.items() if theirs in values}

    mask, tokens = (
        reader.get_field(f"tokenizer.ggml.{key}") for key in ("mask_token_id", "tokens")
    )
    vocab_size = values.get("vocab_size") or (tokens and len(tokens.data))
    if not vocab_size:
        raise DraftError(f"{path} has neither tokenizer.ggml.tokens nor dflash.vocab_size.")
    config, rope = translated(_KEYS), translated(_ROPE_KEYS)
    if rope.get("rope_type") == "none":
        del rope["rope_type"]
    if (width := values.get("rope.dimension_count")) and config.get("head_dim"):
        rope["partial_rotary_factor"] = width / config["head_dim"]
    pattern = values.get("attention.sliding_window_pattern")
    if config.get("sliding_window") and isinstance(pattern, list):
        config["layer_types"] = ["sliding_attention" if x else "full_attention" for x in pattern]
    if "fc.weight" in tensors and values["target_layers"]:
        config["target_hidden_size"] = tensors["fc.weight"].shape[-1] // len(
            values["target_layers"]
        )
    return config | {
        "architectures": ["DFlash2DraftModel" if "selector_rank" in values else "DFlashDraftModel"],
        "vocab_size": vocab_size,
        "draft_vocab_size": len(tensors["d2t"]) if "d2t" in tensors else None,
        "attention_bias": "layers.0.self_attn.q_proj.bias" in tensors,
        "rope_parameters": rope,
        "eagle_aux_hidden_state_layer_ids": values["target_layers"],
        "dflash_config": {
            **translated(_NESTED_KEYS),
            "mask_token_id": mask and mask.contents(),
            "use_swa": bool(config.get("sliding_window")) and "layer_types" not in config,
            "attention_sink_bias": "layers.0.self_attn.attention_sink_bias" in tensors,
        },
    }
