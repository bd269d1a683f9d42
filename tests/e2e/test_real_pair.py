"""The real SmolLM2 and the bundled draft, held to transformers and the authors' package."""

import pytest

from dflash_plugin.cli import main
from tests.support import checkpoints
from tests.support.engine import PLAIN, dflash, engine, greedy
from tests.support.marks import slow
from tests.support.oracles import AuthorsOracle, assert_greedy, assert_proposals, step_lengths
from tests.support.pairs import BUNDLED, SMOL, real_prompts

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


@pytest.mark.parametrize(
    "layout", [slow("speculators"), slow("permuted_taps"), slow("F16"), "Q8_0"]
)
def test_other_layouts_keep_the_acceptance_length(layout, baseline, tmp_path):
    config, tensors = checkpoints.load(BUNDLED)
    if layout == "speculators":
        checkpoints.save(tmp_path / "draft", in_speculators_layout(config), tensors)
    elif layout == "permuted_taps":
        permuted = checkpoints.with_taps_in_order(config, tensors, [28, 4, -1, 22, 14])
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
