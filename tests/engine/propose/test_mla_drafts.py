"""Drafts with latent attention, held to the trainer's reference, and that to transformers."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.checkpoint.spec import Layer, MLASizes
from dflash_plugin.checkpoint.stored import StoredDraft, write_draft
from dflash_plugin.cli import main
from dflash_plugin.cpu.activation import uses_native_kernels
from dflash_plugin.distill.model import TorchDraft
from harness import checkpoints
from harness.checkpoints import random_tensors
from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.oracles import TorchOracle, assert_greedy, assert_proposals
from harness.pairs import mla_draft, tiny_target
from harness.tiny_models import DEPTH, DRAFT, prompts
from tests.support.backends import use_mla_of_one_width
from tests.support.graphs import use_graph_stand_in
from tests.support.warm import assert_pass_on_the_interpreter

SIZES = MLASizes(q_lora_rank=48, kv_lora_rank=32, qk_nope_head_dim=16, v_head_dim=24)
LATENT = replace(DRAFT, mla=SIZES, head_size=8, kv_heads=DRAFT.heads, neox=False)
YARN = dict(
    rope_type="yarn",
    rope_theta=1e4,
    factor=8.0,
    original_max_position_embeddings=32,
    mscale=0.7,
    mscale_all_dim=1.0,
)
FEATURES = {
    "causal_window_and_yarn": {"layers": (Layer(6, True),) * 2, "rope": YARN},  # As Kimi-K3.1's.
    "two_sided_window": {"layers": (Layer(9, False), Layer(None, False))},
    "biases_and_whole_queries": {
        "bias": True,
        "neox": True,
        "mla": replace(SIZES, q_lora_rank=None),
    },
}
PROMPTS = prompts(2, 15, 70)


def assert_served_rightly(e, target, draft, outputs):
    oracle = TorchOracle(target, draft)
    for output in outputs:
        assert_greedy(target, output)
        assert_proposals(oracle, output, e.proposals(output))


@pytest.mark.parametrize("feature", ["causal_window_and_yarn", "biases_and_whole_queries"])
def test_the_references_attention_is_deepseeks(feature):
    """A causal block after its context is the end of one text."""
    spec = replace(LATENT, **FEATURES[feature] | {"layers": (Layer(None, True),)})
    keys = {"q_lora_rank": None} | spec.to_config()
    config = transformers.DeepseekV3Config(**keys, attn_implementation="eager")
    theirs = deepseek.DeepseekV3Attention(config, 0)
    tensors, name = random_tensors(spec), "layers.0.self_attn"
    theirs.load_state_dict({key: tensors[f"{name}.{key}"] for key in theirs.state_dict()})
    ours = TorchDraft(spec, tensors, torch.zeros(8, 64), torch.zeros(8, 64))

    x, positions = torch.randn(1, 45, 64), torch.arange(45)[None]
    angles = deepseek.DeepseekV3RotaryEmbedding(config)(x, positions)
    expected = theirs(x, angles, torch.full((45, 45), -torch.inf).triu(1))[0]
    stored = ours._keys_and_values(name, x[:, :40], positions[:, :40])
    block = positions[:, None, 40:]
    bias = ours._bias(spec.layers[0], block, 40)
    got = ours._attend(name, x[:, None, 40:], block, stored, bias)
    torch.testing.assert_close(got[:, 0], expected[:, 40:], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("feature", "family", "layout"),
    [
        ("causal_window_and_yarn", "mla", "block"),
        ("two_sided_window", "window", "rows"),
        ("biases_and_whole_queries", "dense", "rows"),
    ],
)
def test_proposals_equal_the_references(feature, family, layout, tmp_path):
    spec, target = replace(LATENT, **FEATURES[feature]), tiny_target(family)
    write_draft(StoredDraft(spec, random_tensors(spec)), draft := tmp_path / "draft")
    with engine(target, dflash(draft)) as e:
        assert e.said(f"block_layout={layout}")
        assert_served_rightly(e, target, draft, e.generate(PROMPTS, greedy(14)))


def test_a_trained_draft_with_chunked_prefill_and_prefix_hits_beyond_its_window():
    target, draft = tiny_target("mla"), mla_draft()
    with engine(target, dflash(draft), max_num_batched_tokens=32) as e:
        for _ in range(2):
            outputs = e.generate(prompts(5, 100, 170), greedy(40))
            assert_served_rightly(e, target, draft, outputs)
        assert outputs[2].num_cached_tokens >= 128
        assert e.tokens_per_step(outputs) >= 2


def test_trees_and_an_fp8_cache():
    target, draft = tiny_target("mla"), mla_draft()
    with engine(target, dflash(draft)) as e:
        chains = e.tokens_per_step(e.generate(PROMPTS, greedy(60)))
    with engine(target, dflash(draft, TREES, kv_cache_dtype="fp8")) as e:
        assert e.said("has checked trees")
        assert e.runner.speculator.model.attentions[0].attn.kv_cache.itemsize == 1
        outputs = e.generate(PROMPTS, greedy(60))
        for output in outputs:
            assert_greedy(target, output)
        assert e.tokens_per_step(outputs) > chains


def test_block_is_refused_where_the_kernel_only_decodes():
    speculative = dflash(mla_draft(), PLAIN | {"block_layout": "block"})
    with (
        pytest.raises(ValueError, match="CPU_MLA cannot attend in"),
        engine(tiny_target("mla"), speculative),
    ):
        pass


@pytest.mark.skipif(uses_native_kernels(), reason="the next test runs it")
@pytest.mark.parametrize("layout", ["block", "rows"])
def test_interpreted_graphs_on_vllms_triton_mla(layout, monkeypatch):
    use_graph_stand_in(monkeypatch)
    use_mla_of_one_width(monkeypatch, interprets=True)
    target, draft = tiny_target("mla"), mla_draft()
    with engine(target, dflash(draft, PLAIN | {"block_layout": layout}), max_num_seqs=2) as e:
        outputs = e.generate(prompts(7, 40), [greedy(n, logprobs=None) for n in (3, 12)])
        assert_served_rightly(e, target, draft, outputs)
        assert any(graph.replays for graph in e.runner.speculator.source.graphs.graphs.values())


@pytest.mark.skipif(not uses_native_kernels(), reason="it would run itself")
@pytest.mark.slow
def test_it_holds_on_the_interpreter():
    assert_pass_on_the_interpreter([__file__], "interpreted", 2)


def test_convert_and_doctor_know_it(tmp_path, capsys):
    config, tensors = checkpoints.load(mla_draft())
    renamed = {f"model.{name}": tensor for name, tensor in tensors.items()}
    source = checkpoints.save(tmp_path / "source", config, renamed)
    copy = tmp_path / "copy"
    assert main(["convert", str(source), str(copy)]) == 0
    assert read_draft(str(copy)) == read_draft(str(mla_draft()))
    torch.testing.assert_close(checkpoints.load(copy)[1], tensors)

    capsys.readouterr()
    assert main(["doctor", "--json", str(tiny_target("mla")), str(copy)]) == 0
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert {finding["level"] for finding in findings} == {"ok"}
    assert f"trained for num_speculative_tokens {DEPTH}" in str(findings)
