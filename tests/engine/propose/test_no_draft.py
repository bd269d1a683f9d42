"""Lookup and the budget, for a target that has no draft."""

import pytest

from dflash_kernels.calibration.calibrate_probs import calibrate_probs
from dflash_kernels.calibration.update_calibration import update_calibration
from dflash_kernels.matches.lookup import lookup
from dflash_kernels.matches.merge_matches import merge_matches
from dflash_kernels.tree.build_tree import build_tree
from dflash_kernels.tree.walk_tree import walk_tree
from harness.engine import configure, engine, greedy, no_draft, vllm_log
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.answers import assert_same, count_branches
from tests.support.clocks import price_steps
from tests.support.gpu_emulation import HostWaits, emulate_gpu
from tests.support.graphs import count_steps_off_graphs, use_graph_stand_in

PROMPTS = prompts(120, 150, 9)


def paths_of(tree):
    paths = [()]
    for token, parent in zip(tree.tokens, tree.parents, strict=False):
        paths.append((*paths[parent], token))
    return paths[1:]


def assert_copied(e, output):
    """Each path goes on from an earlier place with the same last token, maybe into itself."""
    whole = (*output.prompt_token_ids, *output.outputs[0].token_ids)
    trees = {anchor: tree for anchor, tree in e.trees(output).items() if anchor < len(whole)}
    assert any(tree.tokens for tree in trees.values())
    for anchor, tree in trees.items():
        for path in paths_of(tree):
            text, wanted = whole[: anchor + 1] + path, (whole[anchor], *path)
            assert any(text[start : start + len(wanted)] == wanted for start in range(anchor))


@pytest.mark.parametrize("family", ["dense", "moe", "hybrid", "mla"])
def test_it_serves_each_family_on_graphs_with_no_cache_of_its_own(family, monkeypatch):
    pair = tiny_pair(family)
    params = [greedy(80), greedy(80, temperature=1.0, seed=1), greedy(80, presence_penalty=0.3)]
    with engine(pair.target) as e:
        expected, layers = e.generate(PROMPTS, params), set(e.runner.get_kv_cache_layer_configs())
    emulate_gpu(monkeypatch)
    use_graph_stand_in(monkeypatch)
    price_steps(monkeypatch, free_rows=32, row=0.1, draft=0)
    with engine(pair.target, no_draft()) as e:
        assert e.said("active: no draft") and e.said("has checked trees")
        assert set(e.runner.get_kv_cache_layer_configs()) == layers
        assert e.runner.get_draft_model() is None and not e.runner.use_aux_hidden_state_outputs
        off_graphs = count_steps_off_graphs(e)
        outputs = e.generate(PROMPTS, params)
        assert e.tokens_per_step(outputs) > 1.8 and count_branches(e, outputs) and not off_graphs
        for output, wanted in zip(outputs, expected, strict=True):
            assert_same(output, wanted)
            assert_copied(e, output)


def test_the_gpus_kernels_offer_both_of_the_texts_continuations(monkeypatch):
    pair = tiny_pair("dense")
    with engine(pair.target, no_draft(budget="fixed")) as e:
        for op in (
            lookup,
            update_calibration,
            calibrate_probs,
            merge_matches,
            build_tree,
            walk_tree,
        ):
            monkeypatch.setattr(op, "implementation", op.triton)
        prompt = [60, 61, 62, 70, 71, 90, 60, 61, 62, 80, 81, 91, 60, 61]
        (forced,) = e.generate([prompt], greedy(2, allowed_token_ids=[62]))
        assert {(70,), (80,)} <= set(paths_of(e.trees(forced)[len(prompt)]))
        (output,) = e.generate(PROMPTS[:1], greedy(20))
        assert_copied(e, output)
        assert e.tokens_per_step([output]) > 1.8
    assert_greedy(pair.target, output)


def test_no_step_waits_for_the_device(monkeypatch):
    emulate_gpu(monkeypatch)
    with engine(tiny_pair("dense").target, no_draft(), enforce_eager=True) as e:
        del e.runner.speculator.propose  # The test's own record reads every proposal.
        with HostWaits() as waits:
            e.generate(PROMPTS, [greedy(30), greedy(30), greedy(9, extra_args={"dflash": 0})])
    assert waits.functions == {"start_copy"}  # Its array is read once the copy has arrived.


@pytest.mark.parametrize(
    ("speculative", "message"),
    [
        ({"method": "dflash", "num_speculative_tokens": 7}, 'no "model"'),
        (no_draft(lookup=False), 'no "model"'),
        (no_draft(depth=256), "num_speculative_tokens is 256"),
        (no_draft(tree_nods=3), "tree_nods"),
        (no_draft() | {"draft_sample_method": "probabilistic"}, "needs a draft"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(speculative, message):
    with pytest.raises(ValueError, match=message):
        configure(tiny_pair("dense"), speculative)


def test_what_we_do_not_serve_falls_back_to_ngram():
    ranks = {"decode_context_parallel_size": 2, "tensor_parallel_size": 4}
    with vllm_log() as log:
        config = configure(tiny_pair("dense"), no_draft(), **ranks)
    assert config.speculative_config.method == "ngram"
    assert any("falls back to vLLM's ngram, because context parallel" in line for line in log)
