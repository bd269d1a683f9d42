"""The sizes of the recipes' models, as their configs state them."""

from dataclasses import replace
from typing import NamedTuple

from dflash_plugin.checkpoint.spec import DFlash2, DraftSpec, Layer, MLASizes


def _text(model_type, hidden, layers, heads, kv_heads, vocabulary, length, **more):
    return dict(
        model_type=model_type,
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=length,
        **more,
    )


_LATENT = dict(
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
)
_DEEPSEEK = _LATENT | dict(intermediate_size=18432, moe_intermediate_size=2048)
_GATED_DELTA = dict(
    head_dim=256,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    mamba_ssm_dtype="float32",
)


def _qwen_moe(experts, width, value_heads):
    return _GATED_DELTA | dict(
        num_experts=experts,
        moe_intermediate_size=width,
        shared_expert_intermediate_size=width,
        linear_num_value_heads=value_heads,
    )


_K3_FULL_LAYERS = [*range(4, 93, 4), 93]
KIMI_K3 = _text("kimi_linear", 7168, 93, 96, 96, 163840, 1 << 20, **_LATENT) | dict(
    intermediate_size=33792,
    moe_intermediate_size=3072,
    routed_expert_hidden_size=3584,
    num_experts=896,
    num_shared_experts=2,
    attn_res_block_size=12,
    linear_attn_config=dict(
        full_attn_layers=_K3_FULL_LAYERS,
        kda_layers=[layer for layer in range(1, 94) if layer not in _K3_FULL_LAYERS],
        num_heads=96,
        head_dim=128,
        short_conv_kernel_size=4,
    ),
)


def _draft(target, layers, inner, heads, kv_heads, aux_layer_ids):
    return DraftSpec(
        hidden_size=target["hidden_size"],
        intermediate_size=inner,
        heads=heads,
        kv_heads=kv_heads,
        head_size=128,
        layers=(Layer(None, False),) * layers,
        vocab_size=target["vocab_size"],
        draft_vocab_size=target["vocab_size"],
        block_size=8,
        mask_id=0,
        aux_layer_ids=tuple(range(aux_layer_ids)),
        aux_hidden_size=target["hidden_size"] * target.get("hc_mult", 1),
        target_layers=None,
        rope={},
    )


def _unknown_draft(target):
    """For one whose config we have not seen: as large as any published for a target so wide."""
    return _draft(
        target, 8, 3 * target["hidden_size"], 32, 4 if target["hidden_size"] <= 2048 else 8, 6
    )


_ARCHITECTURES = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
    "kimi_linear": "KimiLinearForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
}


class Model(NamedTuple):
    config: dict
    billions: float  # Of parameters, as published.
    draft: DraftSpec
    expert_bytes: float = 2  # For each parameter of a routed expert, with its scales.
    config_file: str | None = None  # Among the published configs.

    @property
    def architecture(self):
        return _ARCHITECTURES[self.config["model_type"]]


_QWEN3_8B = _text("qwen3", 4096, 36, 32, 8, 151936, 40960, head_dim=128, intermediate_size=12288)
_CODER = _text("qwen3_moe", 2048, 48, 32, 4, 151936, 262144, head_dim=128)
_CODER |= dict(num_experts=128, moe_intermediate_size=768)
_35B = _text("qwen3_5_moe_text", 2048, 40, 16, 2, 248320, 262144, **_qwen_moe(256, 512, 32))
_397B = _text("qwen3_5_moe_text", 4096, 60, 32, 2, 248320, 262144, **_qwen_moe(512, 1024, 64))
_27B = _text("qwen3_5_text", 5120, 64, 24, 4, 248320, 262144, **_GATED_DELTA)
_27B |= dict(intermediate_size=17408, linear_num_value_heads=48)
_V3 = _text("deepseek_v3", 7168, 61, 128, 128, 129280, 163840, **_DEEPSEEK)
_V3 |= dict(n_routed_experts=256, first_k_dense_replace=3)
_K2 = _text("deepseek_v3", 7168, 61, 64, 64, 163840, 262144, **_DEEPSEEK)
_K2 |= dict(n_routed_experts=384, first_k_dense_replace=1)
_V4 = _text("deepseek_v4", 4096, 43, 64, 1, 129280, 1 << 20, head_dim=512, hc_mult=4)
_V4 |= dict(n_routed_experts=256, moe_intermediate_size=2048, q_lora_rank=1024, index_topk=512)
GPT_OSS = _text("gpt_oss", 2880, 24, 64, 8, 201088, 131072, head_dim=64, intermediate_size=2880)
GPT_OSS |= dict(
    num_local_experts=32,
    sliding_window=128,
    layer_types=["sliding_attention", "full_attention"] * 12,
)
_GEMMA = _text(
    "gemma4_text", 5376, 60, 32, 16, 262144, 262144, head_dim=256, intermediate_size=21504
)
_GEMMA |= dict(
    sliding_window=1024,
    layer_types=[*["sliding_attention"] * 5, "full_attention"] * 10,
    global_head_dim=512,
    num_global_key_value_heads=4,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    tie_word_embeddings=True,
)
_GLM = _text("glm_moe_dsa", 6144, 78, 64, 64, 154880, 1 << 20, **_LATENT)  # GLM-5's.
_GLM |= dict(q_lora_rank=2048, qk_nope_head_dim=192, v_head_dim=256, index_topk=2048)
_GLM |= dict(intermediate_size=12288, moe_intermediate_size=2048, n_routed_experts=256)
_SECOND = DFlash2(2, 16, 256, 16)

MODELS = {
    "Qwen/Qwen3-8B": Model(
        _QWEN3_8B, 8.2, _draft(_QWEN3_8B, 5, 12288, 32, 8, 5), config_file="Qwen--Qwen3-8B"
    ),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": Model(_CODER, 30.5, _unknown_draft(_CODER)),
    "Qwen/Qwen3.6-35B-A3B": Model(
        _35B, 35, _draft(_35B, 8, 6144, 32, 4, 5), config_file="nvidia--Qwen3.6-35B-A3B-NVFP4"
    ),
    "Qwen/Qwen3.5-397B-A17B": Model(
        _397B, 397, _unknown_draft(_397B), config_file="Qwen--Qwen3.5-397B-A17B"
    ),
    "Qwen/Qwen3.8-27B": Model(
        _27B,
        27,
        replace(_draft(_27B, 5, 17408, 32, 8, 5), dflash2=_SECOND).with_window(2048),
        config_file="Qwen--Qwen3.5-27B",
    ),
    "deepseek-ai/DeepSeek-V3": Model(
        _V3, 671, _unknown_draft(_V3), expert_bytes=1, config_file="deepseek-ai--DeepSeek-V3"
    ),
    "deepseek-ai/DeepSeek-V4-Flash": Model(
        _V4,
        284,
        replace(_draft(_V4, 5, 2048, 64, 1, 5), head_size=256).with_window(2048),
        expert_bytes=0.5 + 1 / 32,
        config_file="deepseek-ai--DeepSeek-V4-Flash",
    ),
    "moonshotai/Kimi-K2.5": Model(
        _K2,
        1026,
        _draft(_K2, 6, 18432, 64, 8, 6),
        expert_bytes=0.5 + 2 / 32,
        config_file="moonshotai--Kimi-K2.5",
    ),
    "openai/gpt-oss-20b": Model(
        GPT_OSS,
        21,
        replace(_draft(GPT_OSS, 8, 7680, 64, 8, 5), head_size=64),
        expert_bytes=0.5 + 1 / 32,
    ),
    "google/gemma-4-31B-it": Model(
        _GEMMA, 31, _draft(_GEMMA, 5, 21504, 32, 16, 5).with_window(4096)
    ),
    "zai-org/GLM-5.3": Model(
        _GLM, 743, replace(_unknown_draft(_GLM), dflash2=_SECOND), expert_bytes=1
    ),
    "moonshotai/Kimi-K3": Model(
        KIMI_K3,
        2780,
        replace(
            _draft(KIMI_K3, 5, 14336, 64, 64, 5),
            layers=(*[Layer(4096, False)] * 4, Layer(None, False)),
            head_size=64,
            mla=MLASizes(1536, 512, 128, 128),
            dflash2=_SECOND,
        ),
        expert_bytes=0.5 + 1 / 32,
    ),
}
