"""What `doctor` foretells from the configs is what the engine then does and allocates."""

import json

import pytest

from dflash_plugin.checkpoint import memory
from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.checkpoint.target import read_target
from dflash_plugin.cli import main
from harness.engine import configure, dflash, engine, no_draft
from harness.pairs import Pair, mla_draft, tiny_pair
from harness.tiny_models import DEPTH
from tests.support.doctor import examine

FULL = {"preset": "full"}


def foretold(capsys, target, speculative, *flags):
    capsys.readouterr()
    main(["doctor", "--json", str(target), "--speculative-config", json.dumps(speculative), *flags])
    findings = json.loads(capsys.readouterr().out)["findings"]
    return {finding["check"]: f"{finding['message']} {finding['fix']}" for finding in findings}


@pytest.mark.parametrize(
    ("family", "options", "sizes", "words"),
    [
        ("dense", None, {}, "chains of up to 4 tokens, because the options ask for no trees"),
        ("dense", FULL, {}, "trees of up to 31 nodes. Lookup is on, and the budget is auto"),
        ("dense", FULL, {"pipeline": 2}, "4 tokens, because pipeline parallelism is on"),
        ("moe", FULL, {"data": 2}, "trees of up to 4 nodes"),
        ("kimi", FULL | {"budget": "fixed"}, {}, "trees of up to 4 nodes"),
        ("vision", FULL, {}, "trees of up to 31 nodes"),
        ("hybrid", FULL | {"one_state": False}, {}, "4 tokens, because one_state is off"),
        ("mla", "no draft", {}, "trees of up to 7 nodes"),
    ],
)
def test_the_shape_of_a_gpus_proposals(family, options, sizes, words, capsys, monkeypatch):
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "emulates_gpu", True, raising=False)
    pair = tiny_pair(family)
    speculative = no_draft() if options == "no draft" else dflash(pair.draft, options)
    flags = [f"--{kind}-parallel-size={size}" for kind, size in sizes.items()]
    said = foretold(capsys, pair.target, speculative, "--require-gpu", *flags)["verifies"]
    assert words in said

    arguments = {f"{kind}_parallel_size": size for kind, size in sizes.items()}
    spec = configure(pair, speculative, **arguments).speculative_config
    assert f"of up to {spec.num_speculative_tokens} " in said
    assert f"the budget is {spec.speculator_options['budget']}" in said


@pytest.mark.parametrize(
    ("family", "one_state"), [("hybrid", False), ("hybrid", True), ("mla", False)]
)
def test_memory(family, one_state, capsys):
    pair = tiny_pair(family)
    folder = mla_draft() if family == "mla" else pair.draft
    draft, target = read_draft(str(folder)), read_target(str(pair.target)).geometry
    speculative = dflash(folder, {"preset": "plain", "one_state": one_state})
    said = foretold(capsys, pair.target, speculative)
    with engine(pair.target, speculative, compilation_config={"mode": "STOCK_TORCH_COMPILE"}) as e:
        model = e.runner.speculator.model  # Compiled, its layers keep their weights unpacked.
        own = [*model.model.parameters(), *model.context_store.parameters()]
        weights = sum(parameter.nbytes for parameter in own)
        names = e.runner.speculator.draft_attn_layer_names
        layers = e.runner.get_kv_cache_layer_configs()
    specs = {name: layer.spec for name, layer in layers.items()}

    assert memory.count_weight_bytes(draft, 1, "float32") == weights
    assert f"weights take {weights / 1024:.1f} KiB" in said["draft_memory"]
    paged = {
        n: x.page_size_bytes // x.block_size for n, x in specs.items() if hasattr(x, "head_size")
    }
    entry = paged[min(names)]
    expected = (
        memory.CacheCost(entry, 24 * entry, entry) if draft.mla else memory.CacheCost(2 * entry)
    )
    assert memory.draft_cache_cost(draft, 1, "float32") == expected
    theirs = sum(size for name, size in paged.items() if name not in names)
    assert memory.target_cache_cost(target, 1, "float32").per_token == theirs
    if target.recurrence:
        held = sum(
            x.spec.state_content_size_bytes * (1 + x.manager_config.params.num_speculative_blocks)
            for name, x in layers.items()
            if name not in paged
        )
        count = "one recurrent state" if one_state else f"{DEPTH + 1} recurrent states"
        assert f"holds {count}: {held / 1024:.1f} KiB" in said["state_memory"]


GEMMA_4 = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "vision_config": {"model_type": "gemma4_vision"},
    "text_config": {
        "model_type": "gemma4_text",
        "hidden_size": 64,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "vocab_size": 128,
    },
}


@pytest.mark.parametrize("images", ["vision", None])
def test_doctor_and_the_engine_agree_on_gemma_4(images, capsys, tmp_path):
    from dflash_plugin.engine.config.resolved import deployment_of
    from dflash_plugin.options.support import reason_for_chains

    text = GEMMA_4["text_config"] | {"use_bidirectional_attention": images}
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_4 | {"text_config": text}))
    said = foretold(capsys, tmp_path, no_draft())["verifies"]
    config = configure(Pair(tmp_path, None, None), no_draft(), skip_tokenizer_init=True)
    reason = reason_for_chains(deployment_of(config.speculative_config), "auto")
    assert reason == ("the target has two-sided attention" if images else None)
    assert (f"chains of up to 7 tokens, because {reason}" if images else "trees of") in said


def test_gemma_4_gets_trees_for_text_alone(tmp_path):
    text = GEMMA_4["text_config"] | {"use_bidirectional_attention": "vision"}
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_4 | {"text_config": text}))
    line = ["vllm", "serve", tmp_path, "--skip-tokenizer-init", "--language-model-only"]
    assert "it verifies trees" in examine(*line)["full"]
    assert "two-sided attention" in examine(*line, "--no-language-model-only")["full"]


def test_the_logs_share_of_the_cache_leaves_out_sliding_layers():
    for family, share in (("dense", " (+25%)"), ("window", "")):
        pair = tiny_pair(family)
        with engine(pair.target, dflash(pair.draft)) as e:
            assert e.said("dflash-plugin active")[0].endswith(f"0.2 KiB per token{share}")
