"""Request options give what they give without speculation, in one batch with trees."""

import collections

import pytest
import torch
from safetensors.torch import save_file
from scipy import stats

from harness import tiny_models
from harness.engine import PLAIN, TREES, dflash, engine, greedy, vllm_log
from harness.oracles import AuthorsOracle, assert_greedy, assert_proposals
from harness.pairs import tiny_pair
from harness.tiny_models import DEPTH, FIRST_WORD, load_target, prompts
from tests.support.answers import count_branches
from tests.support.backends import allow_an_e5m2_cache
from tests.support.marks import slow

PROMPTS = prompts(6, 19, 30)


def requests(e):
    """Stops are taken from the plain answer, so that they fall inside accepted runs."""
    from vllm.sampling_params import StructuredOutputsParams

    answer = e.generate(PROMPTS[:1], greedy(30))[0].outputs[0]
    tokens, text = list(answer.token_ids), answer.text
    return {
        "greedy": greedy(30, logprobs=3, prompt_logprobs=1),
        "sampled": greedy(30, temperature=1.2, seed=3, logprobs=2),
        "truncated": greedy(30, temperature=1.5, seed=4, top_k=8, top_p=0.9, min_p=0.02),
        "repetition": greedy(30, repetition_penalty=1.8),
        "frequency": greedy(
            30, frequency_penalty=1.5, presence_penalty=1.0, temperature=0.5, seed=1
        ),
        "bad_words": greedy(12, bad_words=[text[3:5]]),
        "bias": greedy(12, logit_bias={tokens[2]: -50.0, FIRST_WORD: 2.0}),
        "min_tokens": greedy(16, stop_token_ids=tokens[1:3], min_tokens=6, ignore_eos=False),
        "grammar": greedy(
            30,
            structured_outputs=StructuredOutputsParams(regex=r"[a-zA-N]{9}-[a-m]{7}"),
            ignore_eos=False,
        ),
        "opted_out": greedy(30, extra_args={"dflash": 0}),
        "off": greedy(30, extra_args={"dflash": "off"}),
        **{f"stop_token_{i}": greedy(30, stop_token_ids=[tokens[i]]) for i in (2, 3)},
        **{f"stop_text_{i}": greedy(30, stop=[text[i : i + 2]]) for i in (5, 6)},
    }


def summary(output):
    answer = output.outputs[0]
    steps = [*answer.logprobs, *(output.prompt_logprobs or [None])[1:]]
    logprobs = {
        (i, token): entry.logprob for i, step in enumerate(steps) for token, entry in step.items()
    }
    return (list(answer.token_ids), answer.text, answer.finish_reason, answer.stop_reason), logprobs


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_every_option_gives_plain_decodings_result(family):
    pair = tiny_pair(family)
    with engine(pair.target, max_num_seqs=16) as e:
        options = requests(e)
        expected = e.generate(PROMPTS[:1] * len(options), list(options.values()))
    for settings in (PLAIN, TREES, {}, {"p_min": 0.3, "n_min": 2, "budget": "fixed"}):
        with engine(pair.target, dflash(pair.draft, settings), max_num_seqs=16) as e:
            assert e.said("dflash-plugin active")
            outputs = dict(
                zip(
                    options,
                    e.generate(PROMPTS[:1] * len(options), list(options.values())),
                    strict=True,
                )
            )
            for (name, output), wanted in zip(outputs.items(), expected, strict=True):
                assert summary(output)[0] == summary(wanted)[0], (name, settings)
                assert summary(output)[1] == pytest.approx(summary(wanted)[1], abs=3e-4), (
                    name,
                    settings,
                )
            assert set(e.widths(outputs["opted_out"]) + e.widths(outputs["off"])) == {0}
            if settings in (PLAIN, TREES):
                assert (
                    min(
                        max(e.step_lengths(outputs[x])) for x in ("greedy", "repetition", "grammar")
                    )
                    > 1
                )
            assert not e.said("chains for requests with")


@pytest.mark.parametrize(
    ("values", "is_out", "warns"),
    [
        ([0, 0.0, False, "0", "0.0", "false", "False", "off", "OFF", "no"], True, False),
        ([1, True, "on", None], False, False),
        (["disabled", 5, [0]], False, True),
    ],
)
def test_an_opt_out_is_understood_or_warned_of(values, is_out, warns):
    from dflash_plugin.engine.runner.opt_out import opts_out

    for value in values:
        with vllm_log() as log:
            assert opts_out(greedy(extra_args={"DFlash": value})) == is_out
        assert any(f'ignores "dflash": {value!r}' in line for line in log) == warns


def test_a_custom_processor_gets_chains_only_where_it_applies():
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

    class OnRequest(LogitsProcessor):
        def __init__(self, *_):
            pass

        def add_request(self, req_idx, sampling_params):
            return bool(sampling_params.extra_args)

        def apply(self, logits, ctx):
            return logits

    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, TREES), logits_processors=[OnRequest]) as e:
        states = {}
        e.before_each_step(lambda: states.update(e.runner.req_states.req_id_to_index))
        e.generate(PROMPTS[:2], [greedy(9, extra_args={"on": 1}), greedy(9)])
        assert [
            bool(e.runner.speculator.trees.branching[i]) for _, i in sorted(states.items())
        ] == [False, True]
        assert len(e.said("chains for requests with")) == 1


SAMPLERS = {
    "tree": (TREES, {}, 1500),
    "probabilistic": (None, {"draft_sample_method": "probabilistic"}, 150),
}


@pytest.mark.parametrize("kind", ["tree", slow("probabilistic")])
@pytest.mark.newer_only
def test_samples_follow_the_targets_distribution(kind):
    """Of the second and third tokens; the first, from the prefill, is all but certain."""
    (options, more, count), pair, temperature = SAMPLERS[kind], tiny_pair("dense"), 1.6
    prompt, model = PROMPTS[1], load_target(pair.target)
    with engine(pair.target, dflash(pair.draft, options, 2, **more), max_num_seqs=32) as e:
        assert e.said("dflash-plugin active")
        settings = [greedy(3, temperature=temperature, seed=i, logprobs=None) for i in range(count)]
        outputs = e.generate([prompt] * count, settings)
        assert e.tokens_per_step(outputs) > 1.1
    # Each token's place in its own conditional distribution is uniform if the sampling is exact.
    texts = torch.tensor([prompt + list(output.outputs[0].token_ids) for output in outputs])
    probs = (model(texts).logits[:, -3:-1] / temperature).softmax(-1)
    drawn = probs.gather(2, texts[:, -2:, None])
    jitter = torch.rand(drawn.shape, generator=torch.Generator().manual_seed(0))
    places = (probs * (probs > drawn)).sum(2, keepdim=True) + jitter * drawn
    assert stats.kstest(places.flatten(), "uniform").pvalue > 0.001


def test_probabilistic_dflash2_keeps_greedy_text_and_samples_the_lattice(tmp_path):
    pair = tiny_pair("dense")
    tiny_models.train_draft(
        pair.target, tmp_path / "draft", {"selector_top_k": 4}, 80, kind="dflash2"
    )
    with engine(
        pair.target, dflash(tmp_path / "draft", None, draft_sample_method="probabilistic")
    ) as e:
        outputs = e.generate(
            PROMPTS[:1] * 3, [greedy(10), *(greedy(10, temperature=2.0, seed=i) for i in (1, 2))]
        )
        assert_greedy(pair.target, outputs[0])
        assert_proposals(
            AuthorsOracle(pair.target, tmp_path / "draft"), outputs[0], e.proposals(outputs[0])
        )
        assert e.proposals(outputs[1]) != e.proposals(outputs[2])
        finite = e.runner.speculator.draft_logits.values.isfinite().sum(2)
        assert collections.Counter(finite.flatten().tolist()) == {4: 3 * DEPTH, 0: DEPTH}


def test_a_schedule_by_batch_size():
    pair = tiny_pair("dense")
    schedule = [[1, 1, DEPTH], [2, 2, 2], [3, 4, 0]]
    with engine(
        pair.target, dflash(pair.draft, num_speculative_tokens_per_batch_size=schedule)
    ) as e:
        assert e.said("dflash-plugin active")
        outputs = e.generate(PROMPTS, [greedy(tokens) for tokens in (6, 24, 70)])
        assert set(e.widths(outputs[2])) == {0, 2, DEPTH}
        assert_greedy(pair.target, outputs[2])
        assert_proposals(
            AuthorsOracle(pair.target, pair.draft), outputs[2], e.proposals(outputs[2])
        )


def test_reserved_rows_do_not_keep_a_large_batch_waiting():
    """With 31 nodes reserved for each, only 32 requests would fit in a step."""
    pair, sizes = tiny_pair("dense"), []
    limits = {"max_num_seqs": 48, "max_num_batched_tokens": 1024}
    with engine(pair.target, dflash(pair.draft, {}), **limits) as e:
        prepare = e.runner.prepare_attn
        e.runner.prepare_attn = lambda batch: (sizes.append(batch.num_reqs), prepare(batch))[1]
        outputs = e.generate(PROMPTS[2:3] * 48, greedy(80))
        assert sizes[2:5] == [48] * 3
        assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 1
        assert_greedy(pair.target, outputs[-1])


def test_the_budget_verifies_nothing_beyond_a_texts_end():
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, {})) as e:
        for tokens in range(20, 28):
            (output,) = e.generate(PROMPTS[2:], greedy(tokens))
            assert_greedy(pair.target, output)
            assert 1 + sum(e.step_lengths(output)) == tokens
            assert max(e.widths(output)) > 0
            assert not any(e.widths(output)[len(e.step_lengths(output)) :])


@pytest.mark.parametrize(("cache_dtype", "has_trees"), [("fp8", True), ("fp8_e5m2", False)])
def test_fp8_cache(cache_dtype, has_trees, monkeypatch):
    allow_an_e5m2_cache(monkeypatch)
    pair = tiny_pair("dense")
    with engine(pair.target, kv_cache_dtype=cache_dtype) as e:
        expected = [output.outputs[0].token_ids for output in e.generate(PROMPTS)]
    with engine(
        pair.target, dflash(pair.draft, TREES | {"lookup": False}), kv_cache_dtype=cache_dtype
    ) as e:
        assert e.said("dflash-plugin active")
        assert bool(e.said("verifies chains")) != has_trees
        assert e.said(
            "has checked trees" if has_trees else f"cannot read a KV cache in {cache_dtype}"
        )
        outputs = e.generate(PROMPTS)
        assert [output.outputs[0].token_ids for output in outputs] == expected
        assert e.tokens_per_step(outputs) >= 2
        assert e.runner.speculator.model.attentions[0].attn.kv_cache.itemsize == 1


def test_lora_on_the_target(tmp_path):
    from vllm.lora.request import LoRARequest

    pair, generator = tiny_pair("dense"), torch.Generator().manual_seed(0)
    name = "base_model.model.model.layers.1.self_attn.o_proj.lora_{}.weight"
    shapes = {"A": (8, 64), "B": (64, 8)}
    save_file(
        {name.format(k): 0.1 * torch.randn(v, generator=generator) for k, v in shapes.items()},
        tmp_path / "adapter_model.safetensors",
    )
    (tmp_path / "adapter_config.json").write_text(
        '{"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}'
    )
    adapters, results = [LoRARequest("tuned", 1, str(tmp_path)), None], []
    # The defaults' 31 nodes are more than LoRA allows this many requests.
    for speculative in (None, dflash(pair.draft, {"budget": "fixed"})):
        with engine(pair.target, speculative, enable_lora=True, max_num_seqs=32) as e:
            outputs = e.generate(PROMPTS[:1] * 2, greedy(30), lora_request=adapters)
            results.append([summary(output) for output in outputs])
            assert not speculative or (
                e.said("dflash-plugin active") and e.tokens_per_step(outputs) >= 2
            )
    assert results[0][0][1] != pytest.approx(results[0][1][1], abs=1e-3)
    for plain, drafted in zip(*results, strict=True):
        assert drafted[0] == plain[0] and drafted[1] == pytest.approx(plain[1], abs=3e-4)


def test_images_with_m_rope():
    from PIL import Image

    pair, results = tiny_pair("vision"), []
    picture = Image.radial_gradient("L").resize((32, 24)).convert("RGB")
    prompt = {
        "prompt": "ab<|vision_start|><|image_pad|><|vision_end|>cdefg",
        "multi_modal_data": {"image": picture},
    }
    params = [greedy(30), greedy(80, temperature=1.0, seed=3), greedy(30)]
    for options in (None, PLAIN, TREES):
        speculative = None if options is None else dflash(pair.draft, options)
        with engine(pair.target, speculative, limit_mm_per_prompt={"image": 1, "video": 0}) as e:
            assert e.core.vllm_config.model_config.uses_mrope
            with_image, seeded, without = e.generate([prompt, prompt, PROMPTS[1]], params)
            assert_greedy(pair.text_model, without)
            results.append([summary(with_image), summary(seeded)])
            if options is not None:
                assert e.said("dflash-plugin active") and e.tokens_per_step([with_image]) >= 1.5
            if options == TREES:
                assert count_branches(e, [seeded])
    for drafted in results[1:]:
        for found, wanted in zip(drafted, results[0], strict=True):
            assert found[0] == wanted[0] and found[1] == pytest.approx(wanted[1], abs=3e-4)


def test_metrics_count_what_was_verified():
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, {}), async_scheduling=False) as e:
        outputs = e.generate(
            PROMPTS, [greedy(40), greedy(50), greedy(70, extra_args={"dflash": 0})]
        )
        rows = sum(sum(e.widths(output)) for output in outputs)
        assert e.metric("spec_decode_num_verified_tokens") <= e.own_metric("verified_rows") == rows
        accepted = sum(length - 1 for output in outputs for length in e.step_lengths(output))
        assert e.metric("spec_decode_num_accepted_tokens") == accepted > 0
