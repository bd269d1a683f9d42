"""A small config of our own in each publisher's layout, with the keys that its trainer leaves."""

import json

import pytest

from dflash_plugin.checkpoint.inspection import inspect_draft
from dflash_plugin.checkpoint.spec import DFlash2, Layer, MLASizes
from dflash_plugin.cli import main

SIZES = dict(
    hidden_size=96, intermediate_size=160, num_hidden_layers=2, num_attention_heads=6,
    num_key_value_heads=2, head_dim=16, vocab_size=500, max_position_embeddings=4096,
)  # fmt: skip
TARGET = SIZES | {"model_type": "qwen3", "num_hidden_layers": 12, "dtype": "bfloat16"}
RECORDED = dict(
    attention_dropout=0.0, bos_token_id=1, eos_token_id=2, initializer_range=0.02, use_cache=True,
    tie_word_embeddings=False, transformers_version="5.1.0", dtype="bfloat16",
)  # fmt: skip
Z_LAB = SIZES | RECORDED | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}
Z_LAB |= {"num_target_layers": 12, "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}
METHOD = {"mask_token_id": 7, "target_layer_ids": [1, 5, 9]}
SECOND = dict(conv_group_size=8, conv_kernel_size=2, selector_rank=24, selector_top_k=5)
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 48}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
FULL = (Layer(None, False),) * 2

# Each has what it must parse to.
LAYOUTS = {
    "SpecForge": (
        Z_LAB | {"block_size": 6, "dflash_config": METHOD, "rope_theta": 5e4, "rope_scaling": None},
        {"block_size": 6, "layers": FULL, "rope": {"rope_type": "default", "rope_theta": 5e4}},
    ),
    "z-lab, with gpt-oss's keys": (
        Z_LAB
        | {"model_type": "gpt_oss", "attention_bias": True, "initial_context_length": 1024}
        | {"block_size": 4, "dflash_config": METHOD, "rope_theta": 5e4, "rope_scaling": YARN},
        {"block_size": 4, "bias": True},
    ),
    "z-lab, with Gemma's": (
        Z_LAB
        | SLIDING
        | {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 25.0}
        | {"dflash_config": METHOD},
        {"block_size": 16, "layers": (Layer(48, True), Layer(None, False)), "softcap": 25.0},
    ),
    "z-lab's DFlash2": (
        Z_LAB
        | SLIDING
        | {"architectures": ["DFlash2DraftModel"], "is_causal": False}
        | {"dflash_config": METHOD | SECOND | {"block_size": 6, "output_multiplier": 0.25}},
        {"layers": (Layer(48, False),) * 2, "dflash2": DFlash2(2, 8, 24, 5), "logit_scale": 0.25},
    ),
    "speculators": (
        {
            "architectures": ["DFlashDraftModel"],
            "speculators_model_type": "dflash",
            "speculators_version": "0.7.0",
            "speculators_config": {"algorithm": "dflash", "verifier": {"name_or_path": "a/b"}},
            "aux_hidden_state_layer_ids": [2, 6, 10],
            "draft_vocab_size": 200,
            "mask_token_id": 7,
            "max_anchors": 64,
            "target_hidden_size": None,
            "transformer_layer_config": SIZES | RECORDED | {"model_type": "llama"},
        },
        {"block_size": 8, "draft_vocab_size": 200, "layers": FULL, "embedding_scale": 1.0},
    ),
    "MiMo": (
        Z_LAB
        | {"partial_rotary_factor": 0.5, "v_head_dim": 16, "sliding_window": 48}
        | {
            "dflash_config": METHOD
            | {"use_swa": True, "swa_window_size": 32, "attention_sink_bias": True}
            | {"attention_value_scale": 0.5, "num_anchors": 64, "loss_decay_gamma": 3.0}
        },
        {"layers": (Layer(32, False),) * 2, "sinks": True, "value_scale": 0.5},
    ),
    "Kimi-K3": (
        Z_LAB
        | SLIDING
        | dict(q_lora_rank=40, kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=8)
        | dict(v_head_dim=12, qk_head_dim=24, mla_use_nope=False, rope_interleave=True)
        | {"architectures": ["DFlash2DraftModel"], "is_causal": True, "base_model": "a/b"}
        | {"rope_parameters": YARN | {"rope_theta": 5e4, "mscale": 1.0, "mscale_all_dim": 1.0}}
        | {
            "dflash_config": METHOD
            | SECOND
            | {"attention_mode": "mla", "aux_hidden_stream": "attn_res"}
        },
        {
            "mla": MLASizes(40, 32, 16, 12),
            "head_size": 8,
            "neox": False,
            "aux_stream": "attn_res",
        },
    ),
    "JetSpec": (
        Z_LAB | {"dflash_config": METHOD | {"causal_head": True}},
        {"layers": (Layer(None, True),) * 2},
    ),
}


def written(path, config):
    path.write_text(json.dumps(config))
    return str(path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_parses_with_no_warning_and_fits_only_its_own_target(layout, tmp_path):
    config, expected = LAYOUTS[layout]
    inspection = inspect_draft(draft := written(tmp_path / "draft.json", config))
    expected = expected | {"aux_layer_ids": (1, 5, 9), "mask_id": 7}
    assert {key: getattr(inspection.spec, key) for key in expected} == expected
    assert not inspection.warnings and not inspection.builtin_reason
    for changes, status in (({}, 0), ({"hidden_size": 192}, 1), ({"num_hidden_layers": 8}, 1)):
        assert (
            main(["doctor", written(tmp_path / "target.json", TARGET | changes), draft]) == status
        )
