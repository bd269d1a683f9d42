"""The real SmolLM2, with the bundled draft and with one whose results were recorded elsewhere."""

import json

import pytest

from dflash_plugin.cli import main
from dflash_plugin.cli.prompts import BUILT_IN, read_prompts
from tests.support import checkpoints
from tests.support.engine import PLAIN, dflash, engine, greedy
from tests.support.oracles import AuthorsOracle, assert_greedy, assert_proposals
from tests.support.pairs import BUNDLED, SHARED, SMOL, STARTER

pytestmark = pytest.mark.usefixtures("smol_files")
REAL = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 256 << 20}
OWN_PROMPTS = read_prompts(BUILT_IN)[1:4]
needs_starter = pytest.mark.skipif(not SHARED.exists(), reason="needs the starter draft")


def chat(e, conversations, tokens):
    return e.llm.chat(
        conversations, greedy(tokens, ignore_eos=False, logprobs=None), use_tqdm=False
    )


@needs_starter
@pytest.mark.parametrize(
    ("layout", "is_batched"), [("block", False), ("block", True), ("rows", True), ("rows", False)]
)
def test_text_and_steps_equal_the_recorded_reference(layout, is_batched):
    rows = [
        json.loads(line)
        for line in (SHARED / "starter-draft" / "reference.jsonl").read_text().splitlines()
    ]
    rows = rows if is_batched else rows[::4]
    asked = [read_prompts(SHARED / "prompts" / f"{row['set']}.jsonl")[row["index"]] for row in rows]
    with engine(SMOL, dflash(STARTER, PLAIN | {"block_layout": layout}, 7), REAL) as e:
        outputs = chat(e, asked, 64) if is_batched else [chat(e, [one], 64)[0] for one in asked]
        for output, row in zip(outputs, rows, strict=True):
            assert list(output.outputs[0].token_ids) == row["tokens"]
            assert e.step_lengths(output) == row["step_lengths"]


def steps_with(draft, options=PLAIN):
    with engine(SMOL, dflash(draft, options, 7), REAL) as e:
        outputs = chat(e, OWN_PROMPTS, 48)
        return outputs, [e.step_lengths(o) for o in outputs], [e.proposals(o) for o in outputs]


@pytest.fixture(scope="module")
def baseline():
    return steps_with(BUNDLED)


@pytest.fixture(scope="module")
def starter_steps():
    return steps_with(STARTER)[1]


def test_proposals_equal_the_authors(baseline):
    oracle = AuthorsOracle(SMOL, BUNDLED)
    for output, _, proposals in zip(*baseline, strict=True):
        assert_greedy(SMOL, output)
        assert_proposals(oracle, output, proposals, depth=7)


@needs_starter
@pytest.mark.parametrize("layout", ["speculators", "permuted_taps", "F16", "Q8_0"])
def test_other_layouts_keep_the_acceptance_length(layout, starter_steps, tmp_path):
    config, tensors = checkpoints.load(STARTER)
    if layout == "speculators":
        checkpoints.save(tmp_path / "draft", checkpoints.as_speculators(config), tensors)
    elif layout == "permuted_taps":
        checkpoints.save(
            tmp_path / "draft", *checkpoints.with_taps_in_order(config, tensors, [27, 9, 19])
        )
    else:
        path = checkpoints.save_gguf(tmp_path / "draft.gguf", config, tensors, layout)
        assert main(["convert", str(path), str(tmp_path / "draft")]) == 0
    _, steps, _ = steps_with(tmp_path / "draft")
    if layout == "Q8_0":
        assert sum(map(len, steps)) == pytest.approx(sum(map(len, starter_steps)), rel=0.03)
    else:
        assert steps == starter_steps


def test_the_defaults_give_the_same_text_in_fewer_steps(baseline):
    outputs, steps, _ = steps_with(BUNDLED, {"budget": "fixed", "tree_nodes": 15})
    assert [o.outputs[0].token_ids for o in outputs] == [
        o.outputs[0].token_ids for o in baseline[0]
    ]
    assert sum(map(len, steps)) < 0.9 * sum(map(len, baseline[1]))
