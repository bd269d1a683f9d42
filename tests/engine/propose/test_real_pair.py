"""The real SmolLM2 and the bundled draft, held to transformers and the authors' package."""

from itertools import takewhile

import numpy as np
import pytest
import torch

from dflash_plugin.cli import main
from harness import checkpoints
from harness.engine import PLAIN, dflash, engine, greedy
from harness.oracles import AuthorsOracle, assert_greedy, assert_proposals, step_lengths
from harness.pairs import BUNDLED, SMOL, real_prompts
from tests.support.answers import logprobs

pytestmark = [pytest.mark.usefixtures("smol_files"), pytest.mark.newer_only]
REAL = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 256 << 20}
DEPTH = 7


def chat(e, conversations):
    return e.llm.chat(conversations, greedy(48, ignore_eos=False, logprobs=None), use_tqdm=False)


def steps_with(draft, options=PLAIN):
    with engine(SMOL, dflash(draft, options, DEPTH), REAL) as e:
        outputs = chat(e, real_prompts(1))
        return outputs, [e.step_lengths(output) for output in outputs]


@pytest.fixture(scope="module")
def baseline():
    return steps_with(BUNDLED)


@pytest.mark.parametrize("layout", ["block", "rows"])
@pytest.mark.slow
def test_text_proposals_and_steps_equal_the_authors(layout):
    oracle = AuthorsOracle(SMOL, BUNDLED)
    with engine(SMOL, dflash(BUNDLED, PLAIN | {"block_layout": layout}, DEPTH), REAL) as e:
        alone = [chat(e, [messages])[0] for messages in real_prompts(1)]
        for output in [*alone, *chat(e, real_prompts(3))]:
            assert_greedy(SMOL, output)
            assert_proposals(oracle, output, e.proposals(output), depth=DEPTH)
            prompt = output.prompt_token_ids
            text = [*prompt, *output.outputs[0].token_ids]
            expected = step_lengths(oracle, text, len(prompt), DEPTH)
            assert e.step_lengths(output)[:-1] == expected[:-1]  # The answer's end cuts the last.


def in_speculators_layout(config):
    """There only a sliding layer can be causal, so each gets a window that no text fills."""
    layers = ["sliding_attention"] * config["num_hidden_layers"]
    sliding = {"layer_types": layers, "use_sliding_window": True, "sliding_window": 1000}
    nested = config["dflash_config"]
    return checkpoints.as_speculators(
        config | sliding,
        architectures=config["architectures"],
        speculators_model_type="dflash2",
        sliding_window_non_causal=False,
        **{key: value for key, value in nested.items() if key.startswith(("conv_", "selector_"))},
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["speculators", "permuted_taps", "F16", "Q8_0"])
def test_other_layouts_keep_the_acceptance_length(layout, baseline, tmp_path):
    config, tensors = checkpoints.load(BUNDLED)
    if layout == "speculators":
        checkpoints.save(tmp_path / "draft", in_speculators_layout(config), tensors)
    elif layout == "permuted_taps":
        permuted = checkpoints.with_aux_layers_in_order(config, tensors, [28, 4, -1, 22, 14])
        checkpoints.save(tmp_path / "draft", *permuted)
    else:
        path = checkpoints.save_gguf(tmp_path / "draft.gguf", config, tensors, layout)
        assert main(["convert", str(path), str(tmp_path / "draft")]) == 0
    _, steps = steps_with(tmp_path / "draft")
    if layout == "Q8_0":
        assert sum(map(len, steps)) == pytest.approx(sum(map(len, baseline[1])), rel=0.03)
    else:
        assert steps == baseline[1]


def test_the_defaults_give_the_same_text_in_fewer_steps(baseline):
    outputs, steps = steps_with(BUNDLED, {"budget": "fixed", "tree_nodes": 15})
    assert [o.outputs[0].token_ids for o in outputs] == [
        o.outputs[0].token_ids for o in baseline[0]
    ]
    assert sum(map(len, steps)) < 0.9 * sum(map(len, baseline[1]))


def sum_in_float64(monkeypatch):
    """A decoding row's attention then rounds alike, in whatever order it is summed."""
    from dflash_kernels.attention.tree_attention import tree_attention
    from dflash_plugin.cpu.layers import attention

    native = attention.paged_attention

    def attend(out, query, cache, block_table, starts, seq_lens, scale, scales, **more):
        native(out=out, query=query, cache=cache, block_table=block_table, starts=starts,
               seq_lens=seq_lens, scale=scale, scales=scales, **more)  # fmt: skip
        tree_attention.reference(
            out=out, query=query, cache=cache, block_table=block_table, query_start_loc=starts,
            seq_lens=seq_lens, positions=None, tree_mask=torch.ones(len(out), 1), sinks=None,
            scales=scales, scale=scale, window=0, softcap=0.0, max_query_len=1,
        )  # fmt: skip

    monkeypatch.setattr(attention, "paged_attention", attend)
    monkeypatch.setattr(tree_attention, "implementation", tree_attention.reference)


def compare_answers(outputs, expected):
    """How many differ, and the most that a logprob moves before one does."""
    moves = []
    for output, wanted in zip(outputs, expected, strict=True):
        pairs = zip(output.outputs[0].token_ids, wanted.outputs[0].token_ids, strict=True)
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        moves.append(
            (same < 48, np.abs(np.subtract(logprobs(output), logprobs(wanted))[:same]).max())
        )
    return sum(differs for differs, _ in moves), max(move for _, move in moves)


@pytest.mark.slow
def test_on_an_fp8_cache_trees_differ_from_plain_decoding_only_by_the_order_of_summing(monkeypatch):
    def answers(speculative):
        with engine(SMOL, speculative, REAL, kv_cache_dtype="fp8", enforce_eager=True) as e:
            assert not speculative or e.said("has checked trees")
            return e.llm.chat(real_prompts(2), greedy(48), use_tqdm=False)

    trees = dflash(BUNDLED, {"budget": "fixed", "tree_nodes": 15}, DEPTH)
    plain = answers(None)
    print("Trees:", compare_answers(answers(trees), plain))
    sum_in_float64(monkeypatch)
    exact = answers(None)
    print("Plain decoding, summed otherwise:", moved := compare_answers(exact, plain))
    assert moved[1] > 0.01
    assert compare_answers(answers(trees), exact) == (0, 0)
