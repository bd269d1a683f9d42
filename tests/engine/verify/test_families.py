"""Each target family, in float32: transformers' text, and the authors' proposals."""

import pytest

from harness.engine import PLAIN, TREES, dflash, engine, greedy, keep_the_drafts_probabilities
from harness.oracles import AuthorsOracle, assert_greedy, assert_proposals, assert_trees
from harness.pairs import tiny_pair
from harness.tiny_models import DEPTH, prompts

PROMPTS = prompts(3, 17, 32, 45)
FAMILIES = ["dense", "window", "moe", "hybrid", "hybrid_moe", "mla", "kimi"]


def arguments(family):
    return {"language_model_only": True} if family == "kimi" else {}


@pytest.mark.parametrize("family", FAMILIES)
def test_text_and_proposals_equal_the_oracles(family):
    pair = tiny_pair(family)
    oracle = AuthorsOracle(pair.text_model, pair.draft)
    with engine(pair.target, dflash(pair.draft), **arguments(family)) as e:
        assert e.said("dflash-plugin active")
        outputs = e.generate(PROMPTS)
        for output in outputs:
            assert_greedy(pair.text_model, output)
            assert_proposals(oracle, output, e.proposals(output))
        assert e.tokens_per_step(outputs) >= 2
        lengths = {length for output in outputs for length in e.step_lengths(output)}
        assert DEPTH + 1 in lengths and min(lengths) <= DEPTH


@pytest.mark.parametrize("family", FAMILIES)
def test_each_tree_is_the_authors_best_even_after_a_branch_was_accepted(family, monkeypatch):
    keep_the_drafts_probabilities(monkeypatch)
    pair = tiny_pair(family)
    with engine(
        pair.target, dflash(pair.draft, PLAIN | {"tree_nodes": 7}), **arguments(family)
    ) as e:
        outputs = e.generate(
            PROMPTS, [greedy(temperature=0.9, seed=i) for i in range(len(PROMPTS))]
        )
        assert_trees(AuthorsOracle(pair.text_model, pair.draft), outputs, e, nodes=7)


@pytest.mark.parametrize("family", FAMILIES)
def test_trees_and_lookup_give_plain_decodings_text_and_logprobs(family):
    pair = tiny_pair(family)
    settings = [
        greedy(60),
        *(greedy(60, temperature=0.9, seed=7, **cut) for cut in ({}, {"top_k": 5}, {"top_p": 0.8})),
    ]
    with engine(pair.target, **arguments(family)) as e:
        expected = e.generate(PROMPTS, settings)
    assert_greedy(pair.text_model, expected[0])
    with engine(pair.target, dflash(pair.draft, TREES), **arguments(family)) as e:
        outputs = e.generate(PROMPTS, settings)
        for output, wanted in zip(outputs, expected, strict=True):
            assert output.outputs[0].token_ids == wanted.outputs[0].token_ids
            assert output.outputs[0].cumulative_logprob == pytest.approx(
                wanted.outputs[0].cumulative_logprob, abs=2e-3
            )
        assert e.tokens_per_step(outputs) >= 2
        assert not e.said("which is slower")  # No tape was given up.
        assert max(e.widths(outputs[0])) == TREES["tree_nodes"]
        assert not e.said("verifies chains, not trees")


def test_a_bfloat16_hybrid_loads_on_a_processor_with_units_for_it(monkeypatch):
    monkeypatch.setattr("torch.cpu._is_amx_tile_supported", lambda: True)
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)
    pair = tiny_pair("hybrid")
    with engine(pair.target, dflash(pair.draft), dtype="bfloat16") as e:
        assert e.tokens_per_step(e.generate(prompts(9), greedy(30))) > 2
