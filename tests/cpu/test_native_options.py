"""No request option sends a step to Triton's interpreter, and the native code does as vLLM's."""

from collections import Counter

import pytest
import torch
from PIL import Image
from triton.runtime.interpreter import InterpretedFunction

from dflash_plugin.cpu.native.stand_ins.binding import InPlaceOfKernel
from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.pairs import tiny_pair
from harness.tiny_models import FIRST_WORD, prompts

SHADOWED = {
    "_bias_kernel",
    "_bad_words_kernel",
    "_thinking_budget_kernel",
    "_fill_logprob_token_ids_kernel",
    "_prepare_rope_positions_kernel",
    "_apply_prompt_embeds_kernel",
}


def copy_of(argument):
    if not isinstance(argument, torch.Tensor):
        return argument
    return torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype).copy_(
        argument
    )


def shadow_with_vllms_kernels(monkeypatch):
    """Each launch is repeated on the interpreter. Counts those that changed an argument."""
    native_launch, changes = InPlaceOfKernel.__getitem__, Counter()

    def with_shadow(kernel, grid):
        name = kernel._original.fn.__name__

        def launch(*args, **kwargs):
            before, expected = list(map(copy_of, args)), list(map(copy_of, args))
            kernel._original[grid](*expected, **kwargs)
            native_launch(kernel, grid)(*args, **kwargs)
            for found, wanted, old in zip(args, expected, before, strict=True):
                if isinstance(found, torch.Tensor):
                    assert torch.equal(found, wanted), name
                    changes[name] += not torch.equal(found, old)

        return launch if name in SHADOWED else native_launch(kernel, grid)

    monkeypatch.setattr(InPlaceOfKernel, "__getitem__", with_shadow)
    return changes


@pytest.mark.parametrize(
    ("options", "idle"),
    [(PLAIN, set()), (TREES, {"_thinking_budget_kernel"})],  # Ours end a tree's thinking.
    ids=["chains", "trees"],
)
def test_options_run_natively_and_as_vllms_own_kernels_do(options, idle, monkeypatch):
    from vllm.sampling_params import StructuredOutputsParams

    pair, (prompt,) = tiny_pair("vision"), prompts(6)
    with engine(
        pair.target,
        dflash(pair.draft, options),
        reasoning_config={"reasoning_start_str": "ab", "reasoning_end_str": "XYZ"},
        limit_mm_per_prompt={"image": 1, "video": 0},
        enable_prompt_embeds=True,
        max_num_seqs=16,
    ) as e:
        usual = e.generate([prompt], greedy(12))[0].outputs[0]
        tokens, text = usual.token_ids, usual.text
        picture = Image.radial_gradient("L").resize((16, 16)).convert("RGB")
        one_letter = StructuredOutputsParams(regex="[a-c]")
        requests = [
            (prompt, greedy(9, bad_words=[text[2:5], text[6], "zz"])),
            (prompt, greedy(9, logit_bias={tokens[2]: -50.0, FIRST_WORD: 2.0})),
            (prompt, greedy(9, allowed_token_ids=tokens[:3], presence_penalty=1.0)),
            (prompt, greedy(9, stop_token_ids=tokens[1:3], min_tokens=6)),
            (prompt, greedy(9, structured_outputs=one_letter, min_tokens=4, ignore_eos=False)),
            (prompt, greedy(9, logprobs=None, logprob_token_ids=[9, 11])),
            (prompt, greedy(9, logprobs=2, temperature=0.8, top_k=9, top_p=0.9, min_p=0.01)),
            ("cXYZdabc", greedy(9, thinking_token_budget=4)),
            ("abcXYZd", greedy(9, thinking_token_budget=1)),
            ({"prompt_embeds": torch.randn(7, 64)}, greedy(9)),
            (
                {
                    "prompt": "a<|vision_start|><|image_pad|><|vision_end|>bc",
                    "multi_modal_data": {"image": picture},
                },
                greedy(9),
            ),
        ]
        inputs, settings = map(list, zip(*requests, strict=True))

        interpreted, run = [], InterpretedFunction.run

        def noted(kernel, *args, **kwargs):
            interpreted[-1].append(kernel.fn.__name__)
            return run(kernel, *args, **kwargs)

        monkeypatch.setattr(InterpretedFunction, "run", noted)
        e.before_each_step(lambda: interpreted.append([]))
        outputs = e.generate(inputs, settings)
        assert len(interpreted) > 4 and not any(interpreted[1:])  # A few run on arrival.
        assert outputs[7].outputs[0].text[3:6] == "XYZ"
        assert "XYZ" not in outputs[8].outputs[0].text

        changes = shadow_with_vllms_kernels(monkeypatch)
        e.generate(inputs, settings)
        assert set(+changes) == SHADOWED - idle
