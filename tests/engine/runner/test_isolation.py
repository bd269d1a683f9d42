"""One request never changes another's answer, nor how well it is drafted."""

import pytest
import torch
import transformers
from PIL import Image

from dflash_plugin.cpu.activation import uses_native_kernels
from dflash_plugin.cpu.replay.target import ReplayedTarget
from harness.engine import TREES, dflash, engine, greedy
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair
from harness.tiny_models import load_target, prompts


def save_qwen3_vl(folder):
    """The dense target, with a tower whose features are also added to its first layers."""
    torch.manual_seed(0)
    text = load_target(tiny_pair("dense").target)
    rope = text.config.rope_parameters | dict(mrope_section=[3, 3, 2], mrope_interleaved=True)
    settings = text.config.to_dict() | dict(model_type="qwen3_vl_text", rope_parameters=rope)
    like = transformers.AutoConfig.from_pretrained(tiny_pair("vision").target)
    config = transformers.Qwen3VLConfig(
        text_config=settings,
        vision_config=like.vision_config.to_dict()
        | dict(model_type="qwen3_vl", deepstack_visual_indexes=[0], initializer_range=0.5),
        **{name: value for name, value in like.to_dict().items() if name.endswith("token_id")},
    )
    model = transformers.Qwen3VLForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(tiny_pair("vision").target).save_pretrained(folder)


def test_an_image_leaves_nothing_behind_in_a_replayed_target(tmp_path):
    save_qwen3_vl(tmp_path)
    pair = tiny_pair("dense")
    limits = {"image": 1, "video": 0}
    with engine(tmp_path, dflash(pair.draft, TREES), limit_mm_per_prompt=limits) as e:
        assert_greedy(pair.target, e.generate(prompts(9), greedy(16))[0])
        for gradient in (Image.radial_gradient, Image.linear_gradient):
            picture = gradient("L").resize((16, 16)).convert("RGB")
            prompt = "a<|vision_start|><|image_pad|><|vision_end|>bc"
            e.generate([{"prompt": prompt, "multi_modal_data": {"image": picture}}], greedy(4))
        assert_greedy(pair.target, e.generate(prompts(9), greedy(16))[0])
        assert isinstance(e.runner.model.language_model.model.forward, ReplayedTarget)
        assert not e.said("which is slower")


@pytest.mark.parametrize(
    "family", ["window", "hybrid", "mla"] if uses_native_kernels() else ["dense"]
)
def test_a_prompt_of_nans_harms_no_other_request(family):
    pair, length = tiny_pair(family), 30 if uses_native_kernels() else 8
    nans = {"prompt_embeds": torch.full((28, 64), torch.nan)}
    ordinary, params = prompts(20), greedy(length, logprobs=None)
    settings = {"enable_prompt_embeds": True, "enable_prefix_caching": False}
    with engine(pair.target, dflash(pair.draft, TREES | {"lookup": False}), **settings) as e:
        _, beside = e.generate([nans, *ordinary], params)
        (after,) = e.generate(ordinary, params)  # In the blocks and the slot that the NaNs had.
        for output in (beside, after):
            assert_greedy(pair.target, output)
            assert e.tokens_per_step([output]) >= 2
