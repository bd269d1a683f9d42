import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_plugin.checkpoint.errors import BuiltinOnly, DraftError, OtherMethod
from dflash_plugin.checkpoint.parse import parse_draft, read_draft
from dflash_plugin.checkpoint.spec import DFlash2, Layer, MLASizes
from dflash_plugin.checkpoint.target import TargetSpec, default_aux_layer_ids, fit_to_target
from harness.checkpoints import as_speculators
from harness.pairs import SHARED

AS_PUBLISHED = Path(__file__).with_name("z_lab_config.json")
CLEAN, SPEC = json.loads(AS_PUBLISHED.read_text()), read_draft(str(AS_PUBLISHED))
MIXED = ["sliding_attention", "full_attention"]


def parse(nested=(), **top):
    return parse_draft(
        CLEAN | top | {"dflash_config": CLEAN["dflash_config"] | dict(nested)}, "config.json"
    )


@pytest.mark.parametrize(
    ("nested", "top", "layers"),
    [
        ({}, {}, [(None, False)] * 2),
        ({}, {"layer_types": MIXED, "sliding_window": 9}, [(9, True), (None, False)]),
        (
            {},
            {"layer_types": MIXED, "sliding_window": 9, "is_causal": False},
            [(9, False), (None, False)],
        ),
        ({"causal": True}, {}, [(None, True)] * 2),
        ({"causal": True}, {"is_causal": False}, [(None, False)] * 2),
        (
            {"use_swa": True, "swa_window_size": 5},
            {"layer_types": None, "sliding_window": 9},
            [(5, False)] * 2,
        ),
        ({"use_swa": True}, {"sliding_window": 9}, [(9, False)] * 2),
    ],
)
def test_windows_and_causality(nested, top, layers):
    assert parse(nested, **top).layers == tuple(Layer(*layer) for layer in layers)


def test_old_and_new_key_positions_and_layouts_agree():
    old = {
        **CLEAN,
        **CLEAN["dflash_config"],
        "dflash_config": None,
        "rope_parameters": None,
        "rope_theta": 1e5,
    }
    assert parse_draft(old, "") == SPEC == parse({"block_size": 8}, block_size=3)
    assert parse_draft(as_speculators(CLEAN), "") == replace(
        SPEC, target_layers=None, embedding_scale=1.0
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(encoding, tmp_path):
    nulls = dict.fromkeys(
        ("head_dim", "hidden_act", "rope_scaling", "draft_vocab_size", "is_causal")
    )
    path = tmp_path / "config.json"
    path.write_bytes(json.dumps(CLEAN | nulls, indent=2).replace("\n", "\r\n").encode(encoding))
    assert read_draft(str(path)) == read_draft(f"{tmp_path}/") == SPEC


@pytest.mark.parametrize("text", ["", '{"a": 1,}', "[1]", "[" * 100_000, "\0\xff"])
def test_broken_json_names_the_file(text, tmp_path):
    (tmp_path / "config.json").write_bytes(text.encode("latin-1"))
    with pytest.raises(DraftError, match=r"config\.json"):
        read_draft(str(tmp_path))


@pytest.mark.parametrize(
    ("nested", "top", "message"),
    [
        ({}, {"hidden_size": 10**12}, "hidden_size is 1000000000000"),
        ({}, {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({}, {"vocab_size": "49152"}, "vocab_size is '49152'"),
        ({}, {"num_key_value_heads": 2}, "divisor of num_attention_heads"),
        ({}, {"layer_types": MIXED}, "sliding_window is missing"),
        ({}, {"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        (
            {},
            {"rope_parameters": {"rope_type": "yarn", "factor": 1e9}},
            "rope_parameters.factor is 1000000000",
        ),
        ({"mask_token_id": None}, {}, "dflash_config.mask_token_id is missing"),
        ({"mask_token_id": -1}, {}, "dflash_config.mask_token_id is -1; it must be greater"),
        (
            {},
            {"rope_scaling": {"type": "wavy"}},
            "rope_scaling.rope_type is 'wavy'; it must be one",
        ),
        ({}, {"hidden_act": "relu"}, "hidden_act is 'relu'; it must be 'silu', 'gelu' or"),
        ({"sample_from_anchor": True}, {"sample_from_anchor": False}, "sample_from_anchor"),
        ({}, {"architectures": ["DFlash2DraftModel"]}, "conv_group_size is missing"),
    ],
)
def test_bad_values_name_the_file_and_key(nested, top, message):
    with pytest.raises(DraftError, match=rf"^config\.json: .*{message}"):
        parse(nested, **top)


def test_relatives_and_variants_are_told_apart():
    for name in (
        "DSparkDraftModel",
        "DSpineDraftModel",
        "DFlashLagunaForCausalLM",
        "Qwen3ForCausalLM",
    ):
        with pytest.raises(OtherMethod, match=name):
            parse(architectures=[name])
    with pytest.raises(OtherMethod):
        parse(architectures=["DFlash2DraftModel"], no_rope_layers=[1])
    with pytest.raises(BuiltinOnly):
        parse({"use_aux_hidden_state": False})


@pytest.mark.parametrize(
    ("nested", "top", "expected"),
    [
        ({}, {"num_target_layers": 3}, {"target_layers": None}),  # It counts the aux layers.
        ({}, {"num_target_layers": 3, "target_num_hidden_layers": 30}, {"target_layers": 30}),
        ({"num_target_layers": 12}, {}, {"target_layers": 12}),
        ({"mask_token_id": None}, {"pard_token": 7}, {"mask_id": 7}),
        ({"mask_token_id": 49152}, {}, {"mask_id": 49152}),  # The target may have that id.
        ({}, {"eagle_aux_hidden_state_layer_ids": [2, 3, 4]}, {"aux_layer_ids": (1, 2, 3)}),
        ({"target_layer_ids": None}, {"eagle_config": {"layer_ids": [4]}}, {"aux_layer_ids": (3,)}),
        ({}, {"sliding_window": -1}, {"layers": (Layer(None, False),) * 2}),
        ({}, {"max_position_embeddings": 1 << 30}, {"max_positions": 1 << 30}),
        ({}, {"rope_scaling": {"type": "mrope", "mrope_section": [8]}}, {"rope": SPEC.rope}),
        ({}, {"rotary_pct": 0.5}, {"rope": SPEC.rope | {"partial_rotary_factor": 0.5}}),
        (
            {},
            {"rope_scaling": {"rope_dim": 16}},
            {"rope": SPEC.rope | {"partial_rotary_factor": 0.25}},
        ),
        (
            {},
            {"rope_scaling": {"type": "linear", "factor": 2}},
            {"rope": SPEC.rope | {"rope_type": "linear", "factor": 2}},
        ),
    ],
)
def test_keys_as_other_trainers_write_them(nested, top, expected):
    assert parse(nested, **top) == replace(SPEC, **expected)


def test_keys_left_out_mean_what_they_do_to_transformers():
    from transformers import Qwen3Config

    left_out = ("head_dim", "vocab_size", "rope_parameters", "layer_types")
    config = {key: value for key, value in CLEAN.items() if key not in left_out}
    config |= {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    spec, theirs = parse_draft(config, ""), Qwen3Config(**config)
    assert (spec.head_size, spec.vocab_size) == (theirs.head_dim, theirs.vocab_size)
    assert spec.rope == theirs.rope_parameters
    assert spec.to_config()["layer_types"] == theirs.layer_types == MIXED[::-1]


def test_what_is_left_to_the_target():
    assert [default_aux_layer_ids(*sizes) for sizes in [(36, 5), (61, 6), (30, 1)]] == [
        (1, 9, 17, 25, 33),
        (1, 12, 24, 35, 47, 58),
        (15,),
    ]
    gemma = TargetSpec("gemma4_text", 576, 30, 49152, None)
    assert fit_to_target(SPEC, gemma).embedding_scale == 24
    assert fit_to_target(parse_draft(as_speculators(CLEAN), ""), gemma).embedding_scale == 1


_LAYERS = st.sampled_from([
    (Layer(None, False),), (Layer(7, True), Layer(None, False)), (Layer(7, False),) * 3,
    (Layer(3, True), Layer(None, True)),
])  # fmt: skip
_CHANGES = st.fixed_dictionaries(
    {
        "layers": _LAYERS,
        "aux_layer_ids": st.none()
        | st.lists(st.integers(0, 29), min_size=1, max_size=5).map(tuple),
        "softcap": st.none() | st.floats(1, 50),
        "logit_scale": st.floats(0.1, 2),
        "value_scale": st.floats(0.1, 2),
        "embedding_scale": st.none() | st.floats(0.1, 99),
        "dflash2": st.sampled_from([None, DFlash2(2, 16, 8, 4)]),
        "draft_vocab_size": st.integers(4, 49152),
        **dict.fromkeys(
            ("neox", "bias", "sinks", "sample_from_anchor", "keeps_own_head"), st.booleans()
        ),
    }
)


@given(_CHANGES)
def test_a_spec_survives_being_written_and_read(changes):
    spec = replace(SPEC, **changes)
    assert parse_draft(json.loads(json.dumps(spec.to_config())), "") == spec


_FULL = replace(
    SPEC, dflash2=DFlash2(2, 16, 8, 4), layers=(Layer(7, True),) * 2, softcap=3.0
).to_config()
_FULL["rope_parameters"] |= {"rope_type": "yarn", "factor": 2, "partial_rotary_factor": 0.5}
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=600)
@given(st.data(), st.sampled_from([_FULL, as_speculators(_FULL)]), _JSON)
def test_any_value_anywhere_parses_or_is_refused_by_name(data, config, value):
    config = json.loads(json.dumps(config))
    section = data.draw(
        st.sampled_from([config, *(x for x in config.values() if isinstance(x, dict))])
    )
    section[data.draw(st.sampled_from(sorted(section)))] = value
    try:
        spec = parse_draft(config, "config.json")
    except DraftError as error:
        assert isinstance(error, BuiltinOnly) or str(error).startswith("config.json")
    else:
        assert parse_draft(spec.to_config(), "") == spec


PUBLISHED = {
    "Kimi-K3.1-DFlash2-Preview": dict(
        layers=(Layer(1024, True),) * 5,
        mla=MLASizes(q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, v_head_dim=128),
        head_size=64,
        neox=False,
        aux_stream="attn_res",
        softmax_scale=pytest.approx(1.34657**2 / 192**0.5, rel=1e-5),
    ),
    "XiaomiMiMo--MiMo-V2.5-Pro-FP4-DFlash": dict(
        layers=(Layer(1024, False),) * 5, sinks=True, value_scale=0.612, block_size=8
    ),
    "specforge--qwen3-8b-dflash": dict(
        layers=(Layer(None, False),) * 5, aux_layer_ids=(1, 9, 17, 25, 33), trained_depth=15
    ),
    "speculators-layout--Qwen3.6-35B-A3B-DFlash": dict(
        layers=(Layer(None, False),) * 8, aux_layer_ids=(1, 10, 19, 28, 37)
    ),
    "z-lab--Muse-Glimmer-30B-DFlash2": dict(
        layers=(Layer(2048, False),) * 5, softcap=20.0, logit_scale=0.19611613513818404
    ),
    "z-lab--Qwen3.5-4B-DFlash": dict(
        layers=(Layer(4096, True),) * 5 + (Layer(None, False),), mask_id=248077
    ),
    "z-lab--Qwen3.6-35B-A3B-DFlash": dict(
        rope=dict(
            rope_type="yarn",
            rope_theta=1e7,
            factor=64,
            beta_fast=32,
            beta_slow=1,
            original_max_position_embeddings=4096,
        )
    ),
    "z-lab--Qwen3.8-27B-DFlash2": dict(
        layers=(Layer(2048, False),) * 5, dflash2=DFlash2(2, 16, 256, 16), trained_depth=7
    ),
}


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published configs")
def test_published_configs():
    paths = {path.stem: str(path) for path in (SHARED / "configs" / "drafts").iterdir()}
    specs = {name: read_draft(path) for name, path in paths.items()}
    assert {
        name: {key: getattr(spec, key) for key in PUBLISHED[name]} for name, spec in specs.items()
    } == PUBLISHED
    assert specs["XiaomiMiMo--MiMo-V2.5-Pro-FP4-DFlash"].rope["partial_rotary_factor"] == 0.5
    assert (
        specs["speculators-layout--Qwen3.6-35B-A3B-DFlash"].rope
        == specs["z-lab--Qwen3.6-35B-A3B-DFlash"].rope
    )
