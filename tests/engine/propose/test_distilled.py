"""Drafts from `distill`, in the real engine."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from harness import checkpoints
from harness.engine import dflash, engine, greedy, no_draft
from harness.oracles import AuthorsOracle, assert_greedy, assert_proposals
from harness.pairs import tiny_pair
from harness.tiny_models import DEPTH, DRAFT_CONFIG, fine_tune_target, prompts, train_draft
from tests.support.marks import slow

pytestmark = pytest.mark.newer_only


def held_out_prompts(work):
    saved = load_file(work / "answers-000000.safetensors")
    spans = zip(saved["ends"], saved["answer_starts"], strict=False)
    return [saved["tokens"][first : first + length].tolist() for first, length in spans]


def reported(draft):
    return json.loads((draft / "README.md").read_text().partition("```json")[2].strip("`\n"))


@pytest.mark.parametrize("kind", [slow("dflash"), "dflash2"])
def test_a_new_draft_serves_everywhere_as_the_trainer_measured(kind, tmp_path):
    target, draft, work = tiny_pair("dense").target, tmp_path / "draft", tmp_path / "work"
    shape = {"target_layer_ids": [-1, 1, 2], "num_hidden_layers": 3}
    train_draft(target, draft, steps=120, kind=kind, draft_config=shape, work_dir=work)
    theirs = shutil.copytree(draft, tmp_path / "theirs")
    config, tensors = checkpoints.load(draft)
    checkpoints.save(
        theirs, config | {"architectures": [config["architectures"][0] + "BuiltIn"]}, tensors
    )
    oracle, figure = AuthorsOracle(target, draft), reported(draft)["tokens_per_step"]
    assert figure > 2
    for speculative in (dflash(draft, depth=7), dflash(theirs, None, 7)):
        with engine(target, speculative) as e:
            is_ours = type(e.runner.speculator).__name__ == "DFlashTreeSpeculator"
            assert is_ours == (speculative["model"] == str(draft))
            outputs = e.generate(held_out_prompts(work), greedy(32))
            for output in outputs[:4]:
                assert_greedy(target, output)
                assert_proposals(oracle, output, e.proposals(output), depth=7)
            steps = sum(len(e.step_lengths(output)) for output in outputs)
            assert 31 * len(outputs) / steps == pytest.approx(figure, rel=0.01)


@pytest.mark.slow
def test_init_wins_back_what_a_fine_tune_of_the_target_lost(tmp_path):
    pair, tuned = tiny_pair("dense"), tmp_path / "tuned"
    fine_tune_target(pair.target, tuned)
    start = {"init": str(pair.draft), "kind": None, "draft_config": {}}
    # The new language has a ceiling of its own. Tuning is gentler, and needs this long to reach it.
    train_draft(tuned, mended := tmp_path / "mended", steps=500, **start)
    train_draft(tuned, fresh := tmp_path / "fresh", steps=500)
    train_draft(pair.target, kept := tmp_path / "kept", steps=2, **start)

    def served(target, draft):
        texts = prompts(*list(range(6, 22)) * 8, seed=5)  # On 16, two drafts differ by chance.
        with engine(target, dflash(draft), max_num_seqs=32) as e:
            return e.tokens_per_step(e.generate(texts, greedy(32)))

    before = served(pair.target, pair.draft)
    assert served(tuned, pair.draft) < 0.4 * before
    assert served(tuned, mended) > max(0.75 * before, 0.95 * served(tuned, fresh))
    assert served(pair.target, kept) > 0.95 * before
    assert reported(mended)["tokens_per_step_before"] < 0.4 * reported(mended)["tokens_per_step"]


def test_the_last_layer_as_an_aux_layer_and_lookups_figure_are_as_a_server_has_them(tmp_path):
    target, draft, work = tiny_pair("dense").target, tmp_path / "draft", tmp_path / "work"
    shape = {"target_layer_ids": [3, 0]}
    train_draft(target, draft, steps=120, draft_config=DRAFT_CONFIG | shape, work_dir=work)
    chains = no_draft(DEPTH, tree_nodes=0, budget="fixed")
    for speculative, name in (
        (dflash(draft), "tokens_per_step"),
        (chains, "tokens_per_step_of_lookup"),
    ):
        with engine(target, speculative) as e:
            outputs = e.generate(held_out_prompts(work), greedy(32))
            steps = sum(len(e.step_lengths(output)) for output in outputs)
        assert 31 * len(outputs) / steps == pytest.approx(reported(draft)[name], rel=0.02)
    assert reported(draft)["tokens_per_step"] > 2
