"""The keys of a draft's config that we read, section by section."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, Field

from dflash_plugin.checkpoint.fields import (
    Dimension,
    LayerCount,
    NonNegative,
    PositionCount,
    Positive,
    Section,
    TokenCount,
)
from dflash_plugin.checkpoint.spec import AuxStream

Count = Annotated[int, Field(ge=1, le=1 << 23)]
TokenId = Annotated[int, Field(ge=0, le=1 << 23)]
AuxLayerIds = list[Annotated[int, Field(ge=-1, le=1024)]]  # -1 is the embedding's output.
ShiftedAuxLayerIds = list[Annotated[int, Field(ge=0, le=1024)]]  # Here 0 is.
Theta = Annotated[float, Field(gt=1, lt=1e30)]
Share = Annotated[float, Field(gt=0, le=1)]


def _named(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Identity(Section):
    """What tells a DFlash draft from any other model."""

    architectures: list[str] = Field(default_factory=list)
    speculators_model_type: str | None = None


class Rope(Section):
    rope_type: str = _named("rope_type", "type", default="default")
    rope_theta: Theta | None = None
    partial_rotary_factor: Share | None = None
    rope_dim: Count | None = None
    factor: Annotated[float, Field(gt=0, le=1 << 20)] | None = None
    original_max_position_embeddings: PositionCount | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    attention_factor: NonNegative | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    truncate: bool = True


class Transformer(Section):
    """At the top level, or under `transformer_layer_config` in the speculators layout."""

    model_type: str | None = None
    hidden_size: Dimension
    intermediate_size: Dimension
    num_hidden_layers: LayerCount
    num_attention_heads: Dimension
    num_key_value_heads: Dimension | None = None
    head_dim: Dimension | None = None
    vocab_size: TokenCount
    hidden_act: Literal["silu", "gelu", "gelu_pytorch_tanh"] = "silu"
    rms_norm_eps: NonNegative = 1e-6
    attention_bias: bool = False
    add_swa_attention_sink_bias: bool = False
    logit_scale: Positive = 1.0

    layer_types: list[str] | None = None
    sliding_window: int | None = None  # Where no layer slides, some write 0 or -1.
    use_sliding_window: bool = False
    max_window_layers: int | None = None

    max_position_embeddings: PositionCount = 32768
    original_max_position_embeddings: PositionCount | None = None
    rope_parameters: dict[str, Any] = Field(default_factory=dict)
    rope_scaling: dict[str, Any] = Field(default_factory=dict)
    rope_theta: Theta | None = _named("rope_theta", "rotary_emb_base")
    partial_rotary_factor: Share | None = _named(
        "partial_rotary_factor", "rotary_pct", "rotary_emb_fraction"
    )
    is_neox_style: bool = _named("is_neox_style", "rope_is_neox_style", default=True)


class MLAKeys(Section):
    """Beside `Transformer`'s, where `attention_mode` is "mla"."""

    q_lora_rank: Dimension | None = None
    kv_lora_rank: Dimension
    qk_nope_head_dim: Dimension
    qk_rope_head_dim: Annotated[Dimension, Field(multiple_of=2)]
    qk_head_dim: Dimension | None = None  # The sum of those two.
    v_head_dim: Dimension
    rope_interleave: bool = True
    mla_use_nope: Literal[False] = False
    mla_use_output_gate: Literal[False] = False


class Method(Section):
    """Under `dflash_config` in newer files, and at the top level in older ones."""

    block_size: Count | None = None
    mask_token_id: TokenId | None = _named(
        "mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id"
    )
    target_layer_ids: AuxLayerIds | None = _named("target_layer_ids", "dspark_target_layer_ids")
    num_target_layers: int | None = None
    sample_from_anchor: bool | None = None
    input_embedding_scale: Positive | None = None
    output_multiplier: Positive | None = None
    final_logit_softcapping: float | None = None
    use_aux_hidden_state: bool = True
    attention_mode: Annotated[str, AfterValidator(str.lower)] | None = None
    aux_hidden_stream: AuxStream | None = None
    projector_type: str | None = None
    conv_kernel_size: Count | None = None
    conv_group_size: Count | None = None
    selector_rank: Count | None = None
    selector_top_k: Count | None = None


class EagleConfig(Method):
    layer_ids: ShiftedAuxLayerIds | None = None


class DFlashConfig(EagleConfig):
    causal: bool | None = None
    causal_head: bool = False  # JetSpec: a row of the block sees no later one.
    use_swa: bool = False
    swa_window_size: int | None = None
    attention_sink_bias: bool | None = None
    attention_value_scale: Positive = 1.0


class TopLevel(Identity, Method):
    dflash_config: DFlashConfig = Field(default_factory=DFlashConfig)
    eagle_config: EagleConfig = Field(default_factory=EagleConfig)
    transformer_layer_config: dict[str, Any] | None = None
    draft_vocab_size: TokenCount | None = None
    target_hidden_size: Dimension | None = None
    target_num_hidden_layers: int | None = None
    aux_hidden_state_layer_ids: ShiftedAuxLayerIds | None = None
    eagle_aux_hidden_state_layer_ids: ShiftedAuxLayerIds | None = None
    is_causal: bool | None = None
    sliding_window_non_causal: bool = False
    has_own_lm_head: bool = False
    quantization_config: dict[str, Any] | None = _named("quantization_config", "compression_config")

    def method(self) -> Method:
        """Each key from the first place that has it, in vLLM's order."""
        values = {}
        for section in (self, self.eagle_config, self.dflash_config):
            for key in section.model_fields_set & Method.model_fields.keys():
                values[key] = getattr(section, key)
        return Method.model_construct(**values)
