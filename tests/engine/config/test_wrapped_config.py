"""What the key does to a config of another method, before any weight loads."""

import copy
import json

import pytest

from dflash_plugin.cli import main
from dflash_plugin.engine.config.resolved import options_of
from harness import checkpoints
from harness.engine import configure, vllm_log
from harness.pairs import Wrapped, tiny_target, wrapped_pair
from tests.support.gpu_emulation import emulate_gpu

FULL = {"preset": "full"}
SAMPLED = {"draft_sample_method": "probabilistic"}


def findings_of(capsys, pair, speculative):
    capsys.readouterr()
    main(["doctor", str(pair.target), "--json", "--speculative-config", json.dumps(speculative)])
    return {each["check"]: each for each in json.loads(capsys.readouterr().out)["findings"]}


@pytest.mark.parametrize(
    ("method", "family", "lookahead"),
    [
        ("mtp", "hybrid", 3),
        ("eagle3", "mla", 3),
        ("dspark", "dense", 4),
        ("draft_model", "dense", 3),
    ],
)
def test_the_draft_keeps_its_depth_and_the_target_gets_nodes(method, family, lookahead, capsys):
    pair = wrapped_pair(method, family)
    alone, config = (configure(pair, each) for each in (pair.config, pair.with_key(FULL)))
    assert type(alone.speculative_config.speculator_config).__module__.startswith("vllm.")
    assert (alone.num_speculative_tokens, config.num_speculative_tokens) == (3, 31)
    assert alone.num_lookahead_tokens == config.num_lookahead_tokens == lookahead
    again = copy.deepcopy(config)  # As the engine's own process does.
    again.__post_init__()
    assert options_of(again.speculative_config) == options_of(config.speculative_config)
    assert (
        "trees of up to 31 nodes"
        in findings_of(capsys, pair, pair.with_key(FULL))["verifies"]["message"]
    )
    assert "speculator_options" in findings_of(capsys, pair, pair.config)["method"]["fix"]


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        (
            FULL,
            {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2},
            "synthetic",
        ),
        (FULL | {"shared_noise": False}, SAMPLED, "shared_noise is false"),
        (
            FULL,
            {"draft_sample_method": "probabilistic", "use_local_argmax_reduction": True},
            "shows no logits",
        ),
        (FULL, {"method": "ngram", "model": None}, "no draft to wrap"),
    ],
)
def test_what_we_cannot_improve_is_left_exactly_as_vllm_has_it(
    options, settings, cause, monkeypatch, capsys
):
    pair = wrapped_pair("dspark", "dense")
    emulate_gpu(monkeypatch)
    with vllm_log() as log:
        config = configure(pair, pair.with_key(options, **settings))
    (line,) = (line for line in log if "dflash-plugin" in line)
    assert cause in line and "as vLLM serves it" in line
    alone = configure(pair, pair.config | settings)
    assert config.speculative_config.compile_factors() == alone.speculative_config.compile_factors()
    assert config.parallel_config.worker_cls == alone.parallel_config.worker_cls
    for key in ("speculator_options", "enable_adaptive_verification", "num_speculative_tokens"):
        assert getattr(config.speculative_config, key) == getattr(alone.speculative_config, key)
    found = findings_of(capsys, pair, pair.with_key(options, **settings))["method"]
    assert found["level"] == "warning" and (
        "ngram" in found["message"] or cause in found["message"]
    )


def test_a_dspark_recipes_own_keys_are_taken(monkeypatch):
    pair = wrapped_pair("dspark", "dense")
    emulate_gpu(monkeypatch)
    keys = SAMPLED | {"rejection_sample_method": "block", "enable_adaptive_verification": True}
    spec = configure(pair, pair.with_key(FULL, **keys)).speculative_config
    options = options_of(spec)
    assert options.shared_noise and options.lookup and options.budget == "auto"
    assert not spec.enable_adaptive_verification


def test_a_monokernel_gets_the_rows_that_it_would_get_from_vllm(monkeypatch):
    pair = wrapped_pair("dspark", "dense")
    emulate_gpu(monkeypatch)
    monokernel = {"additional_config": {"decode_backend": "latency_specialized"}}
    config = configure(pair, pair.with_key(FULL), **copy.deepcopy(monokernel))
    options = options_of(config.speculative_config)
    assert config.num_speculative_tokens == 3 and options.lookup and not options.cuts_proposals
    assert not options.tree_nodes
    sampled = configure(pair, pair.with_key(FULL, **SAMPLED), **monokernel)
    assert sampled.speculative_config.speculator_options is None


@pytest.mark.parametrize(
    ("method", "changes", "cause"),
    [
        (
            "eagle3",
            {"target_hidden_size": 96},
            "hidden states of size 96, and the target's have 64",
        ),
        ("eagle", {"hidden_size": 96}, "hidden states of size 96"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, "the target has 4 layers"),
        ("dspark", {"dflash_config": {"target_layer_ids": [1, 9]}}, "the target has 4 layers"),
        ("draft_model", {"vocab_size": 256}, "256"),
    ],
)
def test_a_draft_of_another_target_is_refused_by_its_cause(
    method, changes, cause, tmp_path, capsys
):
    pair = wrapped_pair(method, "dense")
    config = json.loads((pair.target / pair.config["model"] / "config.json").read_text())
    checkpoints.save(tmp_path, config | changes, {})
    speculative = pair.with_key(FULL, model=str(tmp_path))
    with pytest.raises(ValueError, match=cause):
        configure(pair, speculative)
    findings = findings_of(capsys, pair, speculative).values()
    assert any(each["level"] == "error" and cause in each["message"] for each in findings)


def test_mtp_on_a_target_without_such_layers_is_refused(capsys):
    target = tiny_target("hybrid")
    pair = Wrapped(target, {"method": "mtp", "num_speculative_tokens": 3}, target)
    with pytest.raises(ValueError, match="states no MTP layers"):
        configure(pair, pair.with_key(FULL))
    assert findings_of(capsys, pair, pair.with_key(FULL))["mtp"]["level"] == "error"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"draft_window": 64}, "draft_window is 64, but"), ({"lookups": True}, "mean 'lookup'")],
)
def test_a_bad_option_is_named(options, cause):
    pair = wrapped_pair("eagle3", "dense")
    with pytest.raises(ValueError, match=cause):
        configure(pair, pair.with_key(options))


def test_doctor_offers_a_targets_own_mtp_and_published_drafts(capsys, tmp_path):
    (target := tmp_path / "Qwen3.8-27B").symlink_to(wrapped_pair("mtp", "hybrid").target)
    assert main(["doctor", str(target)]) == 0
    offers = [x for x in capsys.readouterr().out.splitlines() if "vllm serve" in x]
    configs = [json.loads(line.split("'")[-2]) for line in offers]
    assert [each["method"] for each in configs] == ["dflash", "mtp", "dflash", "dflash", "dspark"]
    pair = Wrapped(target, configs[1], target)
    assert options_of(configure(pair, configs[1]).speculative_config).tree_nodes == 31
