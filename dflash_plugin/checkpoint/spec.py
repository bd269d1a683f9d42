"""What a draft is, whatever layout it came in."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

# What a layer gives in a target with attention residuals, such as Kimi-K3: the running sum of its
# layers, or the mixture that its next layer reads.
AuxStream = Literal["prefix", "attn_res"]


@dataclass(frozen=True)
class Layer:
    window: int | None  # A query sees keys less than this far away.
    causal: bool


@dataclass(frozen=True)
class DFlash2:
    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class MLASizes:
    """By the config's names. The draft's `head_size` is the part that rotates."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True)
class DraftSpec:
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    vocab_size: int  # Rows of its own embedding and codebooks. The target's may differ.
    draft_vocab_size: int  # Rows of the head.
    block_size: int
    mask_id: int
    aux_layer_ids: tuple[int, ...] | None  # Target layers whose outputs are read, in `fc`'s order.
    aux_hidden_size: int
    target_layers: int | None
    rope: dict[str, Any]  # As transformers' `rope_parameters`.
    neox: bool = True
    max_positions: int = 32768
    eps: float = 1e-6
    activation: str = "silu"
    bias: bool = False
    sinks: bool = False
    sample_from_anchor: bool = False  # The anchor's row predicts too, and each row the next token.
    embedding_scale: float | None = None  # None leaves it to the target's family.
    value_scale: float = 1.0
    logit_scale: float = 1.0
    softcap: float | None = None
    keeps_own_head: bool = False
    dflash2: DFlash2 | None = None
    quantization: dict[str, Any] | None = None
    mla: MLASizes | None = None
    aux_stream: AuxStream | None = None  # None leaves it to vLLM.

    @property
    def architecture(self) -> str:
        return "DFlash2DraftModel" if self.dflash2 else "DFlashDraftModel"

    @property
    def trained_depth(self) -> int:
        """The draft tokens in a block of the size that it was trained with."""
        return self.block_size - (not self.sample_from_anchor)

    @property
    def softmax_scale(self) -> float:
        if self.mla is None:
            return self.head_size**-0.5
        # As in DeepSeek-V3, YaRN also sharpens the part of a score that does not rotate.
        stretch = math.log(max(self.rope.get("factor", 1), 1))
        gain = 1 + 0.1 * self.rope.get("mscale_all_dim", 0) * stretch
        return gain**2 / math.sqrt(self.mla.qk_nope_head_dim + self.head_size)

    def with_window(self, limit: int | None) -> "DraftSpec":
        """With no layer's window above `limit`."""
        if limit is None:
            return self
        layers = (replace(x, window=min(x.window or limit, limit)) for x in self.layers)
        return replace(self, layers=tuple(layers))

    def count_cached_values(self, ranks: int) -> int:
        """For one token in one layer, on each tensor-parallel rank."""
        if self.mla:
            return self.mla.kv_lora_rank + self.head_size
        return 2 * max(self.kv_heads // ranks, 1) * self.head_size

    def to_config(self) -> dict[str, Any]:
        """The `config.json` of the z-lab layout, which parses back to this spec."""
        window = next((layer.window for layer in self.layers if layer.window), None)
        causal = {layer.causal for layer in self.layers}
        nested = {
            "block_size": self.block_size,
            "mask_token_id": self.mask_id,
            "target_layer_ids": self.aux_layer_ids and list(self.aux_layer_ids),
            "sample_from_anchor": self.sample_from_anchor or None,
            "attention_sink_bias": self.sinks or None,
            "attention_value_scale": None if self.value_scale == 1 else self.value_scale,
            "input_embedding_scale": self.embedding_scale,
            "output_multiplier": None if self.logit_scale == 1 else self.logit_scale,
            "final_logit_softcapping": self.softcap,
            "attention_mode": "mla" if self.mla else None,
            "aux_hidden_stream": self.aux_stream,
            **(vars(self.dflash2) if self.dflash2 else {}),
        }
        config = {
            "architectures": [self.architecture],
            "model_type": "qwen3",
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": len(self.layers),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocab_size,
            "draft_vocab_size": self.draft_vocab_size,
            "target_hidden_size": self.aux_hidden_size,
            "num_target_layers": self.target_layers,
            "layer_types": [
                "sliding_attention" if x.window else "full_attention" for x in self.layers
            ],
            "sliding_window": window,
            "use_sliding_window": window is not None,
            "is_causal": causal.pop() if len(causal) == 1 else None,
            "rope_parameters": dict(self.rope),
            "is_neox_style": self.neox,
            "max_position_embeddings": self.max_positions,
            "rms_norm_eps": self.eps,
            "hidden_act": self.activation,
            "attention_bias": self.bias,
            "has_own_lm_head": self.keeps_own_head,
            "tie_word_embeddings": False,
            "quantization_config": self.quantization,
            "dflash_config": {key: value for key, value in nested.items() if value is not None},
        }
        if self.mla:
            del config["is_neox_style"]
            config |= vars(self.mla)
            config |= {"qk_rope_head_dim": self.head_size, "rope_interleave": not self.neox}
        return {key: value for key, value in config.items() if value is not None}
