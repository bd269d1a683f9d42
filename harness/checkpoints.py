"""Writes a draft as its various publishers would, without the package's own writer."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from dflash_plugin.checkpoint.tensors import required_shapes


def random_tensors(spec, seed=0):
    """Scaled so that every tensor has a say in the proposals."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in required_shapes(spec).items():
        noise = torch.randn(shape, generator=generator)
        if name == "d2t":
            kept = torch.randperm(spec.vocab_size, generator=generator)[: shape[0]].sort().values
            tensors[name] = kept - torch.arange(shape[0])
        elif name.endswith(("norm.weight", "sink_bias")):
            tensors[name] = 1 + 0.2 * noise
        elif name.endswith("base_kernel"):
            tensors[name] = 0.3 * noise + (torch.arange(shape[1]) == 0)[:, None]
        else:
            tensors[name] = noise * (0.1 if "kernel_projection" in name else 1) / shape[-1] ** 0.5
    return tensors


def load(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def as_speculators(config, **more):
    nested = config["dflash_config"]
    body = {
        k: v for k, v in config.items() if k not in ("dflash_config", "architectures", "block_size")
    }
    return {
        "architectures": ["DFlashDraftModel"],
        "speculators_model_type": "dflash",
        "speculators_config": {"algorithm": "dflash", "verifier": {"name_or_path": "some/target"}},
        "aux_hidden_state_layer_ids": [layer_id + 1 for layer_id in nested["target_layer_ids"]],
        "block_size": config.get("block_size") or nested["block_size"],
        "mask_token_id": nested["mask_token_id"],
        "draft_vocab_size": config["vocab_size"],
        "transformer_layer_config": body | {"model_type": "llama"},
        **more,
    }


def with_aux_layers_in_order(config, tensors, order):
    aux_layer_ids = config["dflash_config"]["target_layer_ids"]
    parts = tensors["fc.weight"].chunk(len(aux_layer_ids), 1)
    nested = config["dflash_config"] | {"target_layer_ids": order}
    fc = torch.cat([parts[aux_layer_ids.index(layer_id)] for layer_id in order], 1)
    return config | {"dflash_config": nested}, tensors | {"fc.weight": fc}


_GGUF_NAMES = [
    ("layers.", "blk."), ("hidden_norm", "enc.output_norm"), ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"), ("self_attn.o_proj", "attn_output"),
    ("self_attn.attention_sink_bias", "attn_sinks.weight"), ("self_attn.", "attn_"),
    ("mlp.", "ffn_"), (".kernel_projection", "_PROJ"),
    ("candidate_selector.hidden_projection", "selector_hidden"), ("_proj.", "."),
    ("_PROJ", "_proj"), ("attention_conv", "attn_conv"), ("mlp_conv", "ffn_conv"),
    (".base_kernel", "_base"), ("candidate_selector.", "selector_"), ("_codebook", ".weight"),
    ("lm_head", "output"), ("embed_tokens", "token_embd"),
]  # fmt: skip


def save_gguf(path, config, tensors, kind="F16", architecture="dflash", raw=None):
    """`raw` gives ready-made quantized blocks for some tensors, by their z-lab names."""
    nested, writer = config["dflash_config"], gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_array(
        "dflash.target_layers", [layer_id + 1 for layer_id in nested["target_layer_ids"]]
    )
    writer.add_uint32("dflash.block_size", config.get("block_size") or nested["block_size"])
    for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"):
        if key in nested:
            writer.add_uint32(f"dflash.{key}", nested[key])
    if config.get("is_causal"):
        writer.add_causal_attention(True)
    if config.get("sliding_window"):
        writer.add_sliding_window(config["sliding_window"])
        writer.add_array(
            "dflash.attention.sliding_window_pattern",
            ["sliding" in x for x in config["layer_types"]],
        )
    writer.add_mask_token_id(nested["mask_token_id"])
    writer.add_token_list([str(i) for i in range(config["vocab_size"])])
    for original, tensor in tensors.items():
        name = "output_norm.weight" if original == "norm.weight" else original
        for ours, theirs in _GGUF_NAMES:
            name = name.replace(ours, theirs)
        stored = gguf.GGMLQuantizationType[kind if tensor.dim() == 2 else "F32"]
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[stored][0]:  # Its rows are no whole blocks.
            stored = gguf.GGMLQuantizationType.F32
        if name == "d2t":
            writer.add_tensor(name, tensor.numpy() + np.arange(len(tensor)))
        elif original in (raw or {}):
            writer.add_tensor(name, raw[original][1], raw_dtype=raw[original][0])
        else:
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
