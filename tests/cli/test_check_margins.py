"""The margins that `check` takes for rounding, by the target's types."""

import json

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from dflash_plugin.checkpoint.target import read_quantization
from dflash_plugin.cli.check import near_tie_of
from harness.pairs import SMOL, real_prompts
from tests.support.quantized import round_to_fp8, round_to_nvfp4


def log_of(dtype="bfloat16", quantization=None, cache="auto"):
    """In the words of vLLM's own lines."""
    return (
        f"INFO [core.py:1] Initializing a V1 LLM engine with config: model='a/b-NVFP4-free', "
        f"dtype=torch.{dtype}, quantization={quantization}, kv_cache_dtype={cache}, seed=0\n"
    )


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (log_of("float32"), ("float32", 0.001)),
        (log_of(), ("bfloat16", 0.5)),
        (log_of("float16", cache="fp8"), ("fp8", 0.5)),
        (log_of(quantization="fp8"), ("fp8", 1.5)),
        (log_of(quantization="modelopt_fp4"), ("modelopt_fp4", 6.0)),
    ],
)
def test_the_margin_follows_the_coarsest_type(log, expected):
    assert near_tie_of(log, {}) == expected


@pytest.mark.parametrize(
    ("layout", "margin"), [("nvfp4-pack-quantized", 6), ("float-quantized", 1.5)]
)
def test_the_config_says_what_a_general_method_rounds_to(layout, margin, tmp_path):
    config = {"text_config": {"hidden_size": 8, "quantization_config": {"format": layout}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    log = log_of(quantization="compressed-tensors")
    assert near_tie_of(log, read_quantization(str(tmp_path)))[1] == margin


def attention_with_weights_in(dtype):
    def attend(module, query, key, value, attention_mask, scaling, **_):
        key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
        scores = query @ key.mT * scaling
        scores = scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), -torch.inf)
        return (scores.softmax(-1).to(dtype).float() @ value).transpose(1, 2), None

    return attend


@pytest.fixture(scope="module")
def answered():
    """Prompts, each followed by 48 tokens of the model's own answer."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    asked = tokenizer.apply_chat_template(
        real_prompts(8), add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    answers = model.generate(**asked, min_new_tokens=48, max_new_tokens=48, do_sample=False)
    return [
        text[-48 - n :] for text, n in zip(answers, asked["attention_mask"].sum(1), strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "rounding"), [("fp8", round_to_fp8), ("fp4", round_to_nvfp4)])
@torch.inference_mode()
def test_the_margin_covers_two_sound_kernels_under_rounded_activations(method, rounding, answered):
    """One of them rounds attention's weights to bfloat16, as a GPU's do."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: rounding(*inputs))

    def logits_with(dtype):
        AttentionInterface.register("rounding", attention_with_weights_in(dtype))
        model.set_attn_implementation("rounding")
        return torch.cat([model(text[None, :-1], logits_to_keep=48).logits[0] for text in answered])

    plain, other = logits_with(torch.float32), logits_with(torch.bfloat16)
    margins = plain.amax(1) - plain.gather(1, other.argmax(1, keepdim=True))[:, 0]
    print(f"{method}: {margins.count_nonzero()} of {len(margins)} differ, by {margins.max():.2f}")
    narrow, wide = (near_tie_of(log_of(quantization=name), {})[1] for name in (None, method))
    assert narrow < margins.max() <= wide
