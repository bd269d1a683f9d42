"""What differs between the tested versions of vLLM, and what must not."""

import json
import subprocess
from dataclasses import fields, replace
from importlib import metadata

import pytest

from dflash_plugin.options.presets import KNOWN_SETTINGS
from dflash_plugin.porting.changes import recorded_versions
from harness import checkpoints
from harness.engine import PLAIN, TREES, configure, dflash, engine, greedy, no_draft, vllm_log
from harness.oracles import assert_greedy
from harness.pairs import for_builtin, tiny_pair, weak_draft
from harness.tiny_models import DEPTH, DRAFT, prompts
from tests.support.proposals import record_families
from tests.support.warm import ENV, ROOT

OLDER = ROOT / f".venv-{recorded_versions()[0]}"
CONNECTOR = {
    "kv_connector": "IdleConnector",
    "kv_connector_module_path": "tests.support.connector",
    "kv_role": "kv_producer",
}


def keys_of(config):
    import vllm.config

    return {field.name for field in fields(getattr(vllm.config, config)) if field.init}


def skip_without(config, key):
    if key not in keys_of(config):
        pytest.skip(f"this vLLM has no {key}")


@pytest.mark.slow
@pytest.mark.newer_only
@pytest.mark.skipif(not OLDER.exists(), reason="`make test` installs the older vLLM")
def test_both_versions_give_the_same_text_and_proposals():
    assert metadata.version("vllm") != recorded_versions()[0]
    ours = record_families()
    command = [OLDER / "bin" / "python", "-m", "tests.support.proposals"]
    run = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-6000:]
    assert json.loads(run.stdout.splitlines()[-1]) == ours
    assert all(any(answer["trees"] for answer in answers) for answers in ours.values())


def test_a_bfloat16_hybrid_with_no_draft_gives_plain_decodings_text():
    """Its prompts are long enough for vLLM to ask for a state in the middle of one."""
    target, texts, answers = tiny_pair("hybrid").target, prompts(9, 150, 200), []
    for speculative in (None, no_draft(budget="fixed")):
        with engine(target, speculative, dtype="bfloat16") as e:
            outputs = e.generate(texts, greedy(30))
            answers.append([output.outputs[0].token_ids for output in outputs])
            assert not speculative or e.tokens_per_step(outputs) > 1.2
    assert answers[0] == answers[1]


def test_the_cpu_compiles_nothing_unless_it_is_asked_to():
    pair = tiny_pair("dense")
    assert configure(pair, dflash(pair.draft)).compilation_config.mode == 0
    assert configure(pair, None, compilation_config={"mode": 2}).compilation_config.mode == 2


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_draft_temperature_scale_scales_the_drafts_temperature_alone(kind):
    skip_without("SpeculativeConfig", "draft_temperature_scale")
    target = tiny_pair("dense").target
    draft = tiny_pair("dense").draft if kind == "dflash" else weak_draft("dense")

    def proposals(draft, temperature, scale):
        more = {"draft_sample_method": "probabilistic", "draft_temperature_scale": scale}
        params = greedy(14, temperature=temperature, top_k=1, seed=1, logprobs=None)
        with engine(target, dflash(draft, None, **more)) as e:
            (output,) = e.generate(prompts(18), params)
            assert_greedy(target, output)
            return e.proposals(output)

    scaled = proposals(draft, 0.5, 4.0)
    assert scaled == proposals(draft, 2.0, None) != proposals(draft, 0.5, None)
    if kind == "dflash":  # Our DFlash2 draws with noise of its own.
        assert scaled == proposals(for_builtin(draft), 0.5, 4.0)


def test_a_draft_temperature_scale_of_zero_keeps_trees():
    skip_without("SpeculativeConfig", "draft_temperature_scale")
    pair, runs = tiny_pair("dense"), []
    for more in ({}, {"draft_temperature_scale": 0}):
        with engine(pair.target, dflash(pair.draft, TREES, **more)) as e:
            runs.append(e.trees(*e.generate(prompts(9), greedy(temperature=0.8, seed=1))))
    assert runs[0] and runs[0] == runs[1]


def test_we_know_every_speculative_option():
    assert keys_of("SpeculativeConfig") <= KNOWN_SETTINGS


@pytest.mark.parametrize("has_draft", [True, False])
def test_an_option_that_we_do_not_know_falls_back(has_draft, tmp_path, monkeypatch):
    known = KNOWN_SETTINGS - {"enforce_eager"}
    monkeypatch.setattr("dflash_plugin.options.presets.KNOWN_SETTINGS", known)
    pair = tiny_pair("dense")
    spec = replace(DRAFT, aux_layer_ids=(0, 2))  # The built-in would sort them.
    draft = checkpoints.save(tmp_path, spec.to_config(), checkpoints.random_tensors(spec))
    speculative = dflash(draft, TREES) if has_draft else no_draft()
    with vllm_log() as log:
        spec = configure(pair, speculative | {"enforce_eager": True}).speculative_config
    assert any("because enforce_eager is set, and the plugin does not know" in x for x in log)
    assert spec.speculator_options is None


def test_the_cpu_refuses_replayssm_by_name():
    pair = tiny_pair("hybrid")
    with pytest.raises(ValueError, match="no kernels for --use-replayssm"):
        configure(pair, dflash(pair.draft, PLAIN), use_replayssm=True)


def test_one_state_takes_the_place_of_replayssm():
    pair = tiny_pair("hybrid")
    with engine(pair.target, dflash(pair.draft, {"preset": "full"}), use_replayssm=True) as e:
        assert e.said("turns --use-replayssm off") and e.said("keeps one recurrent state")
        assert not e.core.vllm_config.cache_config.use_replayssm
        assert_greedy(pair.text_model, *e.generate(prompts(9)))


@pytest.mark.parametrize("options", [PLAIN, {"preset": "full", "one_state": False}], ids=str)
def test_without_one_state_replayssm_keeps_the_state(options, monkeypatch):
    """The CPU has no kernels for it, so this goes only as far as the config."""
    from vllm.platforms import current_platform

    pair = tiny_pair("hybrid")
    monkeypatch.setattr(type(current_platform), "refuse_replayssm", lambda *_: None)
    with vllm_log() as log:
        config = configure(pair, dflash(pair.draft, options), use_replayssm=True)
    assert any("leaves the recurrent state to --use-replayssm" in line for line in log)
    assert config.cache_config.use_replayssm and config.num_speculative_tokens == DEPTH


def test_our_statistics_survive_kv_checksums(monkeypatch):
    skip_without("KVTransferConfig", "enable_kv_checksum")
    checksums = "vllm.distributed.kv_transfer.kv_checksum.checksum"
    monkeypatch.setattr(f"{checksums}.kv_checksum_platform_supported", lambda: True)
    pair, sent = tiny_pair("dense"), {"kv_transfer_params": {"do_remote_decode": True}}
    connector = CONNECTOR | {"enable_kv_checksum": True}
    with engine(pair.target, dflash(pair.draft, TREES), kv_transfer_config=connector) as e:
        (output,) = e.generate(prompts(40), greedy(12, extra_args=sent))
        assert output.kv_transfer_params["kv_checksums"]
        assert e.own_metric("chain_requests") == 1  # It is counted in the step that has them.
    assert_greedy(pair.target, output)


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.parametrize("options", [PLAIN, {"preset": "full"}], ids=["plain", "full"])
def test_a_prefill_instance_may_skip_verification(family, options):
    skip_without("SpeculativeConfig", "prefill_skip_draft_verification")
    pair = tiny_pair(family)
    speculative = dflash(pair.draft, options, prefill_skip_draft_verification=True)
    with engine(pair.target, speculative, kv_transfer_config=CONNECTOR) as e:
        assert e.said("dflash-plugin active")
        for output in e.generate(prompts(9, 40), greedy(12)):
            assert_greedy(pair.text_model, output)
            assert set(e.widths(output)) == {0}
