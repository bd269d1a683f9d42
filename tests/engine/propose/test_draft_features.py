"""Every feature of a draft, with random weights, whose proposals any slip would change."""

from dataclasses import replace

import pytest
import torch

from dflash_plugin.checkpoint.spec import DFlash2, Layer
from dflash_plugin.checkpoint.stored import StoredDraft, write_draft
from harness import checkpoints
from harness.checkpoints import random_tensors
from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.oracles import AuthorsOracle, TorchOracle, assert_greedy, assert_proposals
from harness.pairs import tiny_pair
from harness.tiny_models import DEPTH, DRAFT, MASK, prompts

FULL, SLIDING, TWO_SIDED, CAUSAL = (
    Layer(None, False),
    Layer(6, True),
    Layer(6, False),
    Layer(None, True),
)
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
}
SECOND = DFlash2(conv_kernel_size=2, conv_group_size=16, selector_rank=16, selector_top_k=8)
SCALES = {"embedding_scale": 3.0, "logit_scale": 4.0, "softcap": 2.0}
AUTHORS_HAVE = {
    "plain": {},
    "sliding": {"layers": (SLIDING, SLIDING)},
    "mixed": {"layers": (SLIDING, FULL)},
    "causal": {"layers": (CAUSAL, CAUSAL)},
    "two_sided_window": {"layers": (TWO_SIDED, TWO_SIDED)},
    "yarn": {"rope": YARN},
    "yarn_mscale": {"rope": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "truncate": False}},
    "linear_rotary": {"rope": DRAFT.rope | {"rope_type": "linear", "factor": 3}},
    "bias": {"bias": True},
    "gelu": {"activation": "gelu"},
    "scales": SCALES,
    "repeated_tap": {"aux_layer_ids": (1, 0, 1)},
    "dflash2": {"dflash2": SECOND, "layers": (TWO_SIDED, TWO_SIDED)},
    "dflash2_scales": {"dflash2": replace(SECOND, conv_kernel_size=3), **SCALES},
}
AUTHORS_LACK = {
    "anchor_first": {"sample_from_anchor": True},
    "partial_rotary": {"rope": DRAFT.rope | {"partial_rotary_factor": 0.5}},
    "interleaved_rotary": {"neox": False},
    "sinks_and_value_scale": {"sinks": True, "value_scale": 0.6, "layers": (TWO_SIDED, TWO_SIDED)},
    "reduced_vocabulary": {"draft_vocab_size": 64},
    "own_head": {"keeps_own_head": True},
    "dflash2_anchor_first": {"dflash2": SECOND, "sample_from_anchor": True},
}
FEATURES = AUTHORS_HAVE | AUTHORS_LACK
PROMPTS = prompts(2, 15, 33)


@pytest.fixture
def target():
    return tiny_pair("dense").target


def random_draft(folder, extra=None, **changes):
    spec = replace(DRAFT, **changes)
    write_draft(StoredDraft(spec, random_tensors(spec) | (extra or {})), folder / "draft")
    return folder / "draft"


def assert_serves(target, draft, oracle, options=PLAIN, inputs=PROMPTS, **arguments):
    with engine(target, dflash(draft, options), **arguments) as e:
        assert e.said("dflash-plugin active")
        for output in e.generate(inputs, greedy(14)):
            assert_greedy(target, output)
            assert_proposals(oracle, output, e.proposals(output))


@pytest.mark.parametrize("feature", FEATURES)
def test_proposals_equal_the_oracles(feature, target, tmp_path):
    draft = random_draft(tmp_path, **FEATURES[feature])
    assert_serves(
        target, draft, (AuthorsOracle if feature in AUTHORS_HAVE else TorchOracle)(target, draft)
    )


@pytest.mark.parametrize(
    "feature",
    [
        "anchor_first",
        "partial_rotary",
        "interleaved_rotary",
        "sinks_and_value_scale",
        "reduced_vocabulary",
    ],
)
def test_the_builtin_agrees_with_our_reference(feature, target, tmp_path):
    draft = random_draft(tmp_path, **FEATURES[feature], aux_layer_ids=(0, 2))
    oracle = TorchOracle(target, draft)
    config, tensors = checkpoints.load(draft)
    theirs = checkpoints.save(
        tmp_path / "theirs", config | {"architectures": ["DFlashDraftModelBuiltIn"]}, tensors
    )
    with engine(target, dflash(theirs, None)) as e:
        assert type(e.runner.speculator).__name__ == "DFlashSpeculator"
        for output in e.generate(PROMPTS, greedy(14)):
            assert_proposals(oracle, output, e.proposals(output))


@pytest.mark.parametrize("feature", ["plain", "mixed", "causal", "anchor_first", "dflash2_scales"])
def test_rows_layout_with_a_full_batch(feature, target, tmp_path):
    draft = random_draft(tmp_path, **FEATURES[feature])
    options = PLAIN | {"block_layout": "rows"}
    assert_serves(target, draft, TorchOracle(target, draft), options, max_num_seqs=len(PROMPTS))


def test_mixed_layers_that_share_one_cache_group(target, tmp_path):
    draft = random_draft(tmp_path, **FEATURES["mixed"])
    assert_serves(target, draft, AuthorsOracle(target, draft), disable_hybrid_kv_cache_manager=True)


def test_own_embedding_and_head(target, tmp_path):
    own = {
        name: torch.randn(DRAFT.vocab_size, 64)
        for name in ("embed_tokens.weight", "lm_head.weight")
    }
    draft = random_draft(tmp_path, own)
    assert_serves(target, draft, TorchOracle(target, draft))


def test_mask_embedding_leaves_the_mask_id_an_ordinary_token(target, tmp_path):
    draft = random_draft(tmp_path)
    torch.save({"embedding": torch.randn(64), "mask_token_id": MASK}, draft / "mask_embedding.pt")
    oracle = TorchOracle(target, draft)
    assert_serves(target, draft, oracle, inputs=[[MASK, *PROMPTS[1], MASK]])
    with engine(target, dflash(draft)) as e:
        (output,) = e.generate(PROMPTS[:1], greedy(5, allowed_token_ids=[MASK]))
        assert list(output.outputs[0].token_ids) == [MASK] * 5
        assert_proposals(oracle, output, e.proposals(output))


def test_an_empty_proposal_fails_the_oracle(target, tmp_path):
    draft = random_draft(tmp_path)
    with pytest.raises(AssertionError, match=r"\[\]"):
        assert_serves(target, draft, AuthorsOracle(target, draft), PLAIN | {"p_min": 1})


def test_speculators_full_layers_stay_two_sided(target, tmp_path):
    """The built-in makes every layer causal here, which is not how the draft was trained."""
    draft = random_draft(tmp_path, **FEATURES["mixed"])
    config, tensors = checkpoints.load(draft)
    config = checkpoints.as_speculators(config, sliding_window_non_causal=False)
    converted = checkpoints.save(
        tmp_path / "other", config, tensors | {"t2d": torch.ones(DRAFT.vocab_size)}
    )
    assert_serves(target, converted, AuthorsOracle(target, draft))


def test_missing_aux_layers_follow_the_authors_rule(target, tmp_path):
    draft = random_draft(tmp_path, aux_layer_ids=None)
    with engine(target, dflash(draft)) as e:
        assert e.said("lists no target layers")
        (output,) = e.generate(PROMPTS[1:2], greedy(8))
        assert_proposals(AuthorsOracle(target, draft), output, e.proposals(output))


def test_draft_window_bounds_what_is_read_and_held(target, tmp_path):
    draft = random_draft(tmp_path)
    oracle = TorchOracle(target, draft, replace(DRAFT, layers=(Layer(20, False),) * 2))
    with engine(target, dflash(draft, PLAIN | {"draft_window": 20})) as e:
        assert e.said("MiB per request")
        (group,) = e.runner.speculator.source.layout.group_blocks
        manager, held = (
            e.core.scheduler.kv_cache_manager.coordinator.single_type_managers[group],
            [],
        )
        e.before_each_step(
            lambda: held.append(
                sum(
                    not b.is_null for kv_blocks in manager.req_to_blocks.values() for b in kv_blocks
                )
            )
        )
        most = []
        for prompt in prompts(96, 208):
            (output,) = e.generate([prompt], greedy(20))
            assert_proposals(oracle, output, e.proposals(output))
            most.append(max(held[-12:]))
        assert most[0] == most[1] <= 5


@pytest.mark.parametrize("feature", ["plain", "dflash2"])
def test_a_chain_from_the_tree_builder_is_the_drafts_own(feature, target, tmp_path):
    """With a p_min that cuts nothing, and before calibration has learnt to reorder anything."""
    draft = random_draft(tmp_path, **FEATURES[feature])
    with engine(target, dflash(draft, PLAIN | {"p_min": 1e-9})) as e:
        for output in e.generate(PROMPTS, greedy(2)):
            first = min(e.proposals(output))
            assert len(e.proposals(output)[first]) == DEPTH
            assert_proposals(
                AuthorsOracle(target, draft), output, {first: e.proposals(output)[first]}
            )


@pytest.mark.parametrize("feature", ["dflash2", "reduced_vocabulary", "anchor_first"])
def test_trees(feature, target, tmp_path):
    with engine(target, dflash(random_draft(tmp_path, **FEATURES[feature]), TREES)) as e:
        for output in e.generate(PROMPTS, greedy(30)):
            assert_greedy(target, output)
            assert set(e.widths(output)) == {TREES["tree_nodes"]}


def test_float16_does_not_overflow_the_draft(tmp_path):
    pair = tiny_pair("dense")
    config, tensors = checkpoints.load(pair.draft)
    huge = checkpoints.save(
        tmp_path / "draft", config, tensors | {"fc.weight": tensors["fc.weight"] * 1e5}
    )
    with engine(pair.target, dflash(huge), dtype="float16") as e:
        assert e.said("computed in bfloat16")
        assert e.tokens_per_step(e.generate(PROMPTS)) >= 2


def test_a_quantized_draft_equals_its_dequantized_self(target, tmp_path):
    from tests.support.int8 import quantize

    config, tensors = checkpoints.load(random_draft(tmp_path))
    stored, restored = quantize(tensors)
    config |= {"quantization_config": {"quant_method": "test_int8"}}
    draft = checkpoints.save(tmp_path / "int8", config, stored)
    assert_serves(target, draft, TorchOracle(target, draft, tensors=restored))
