"""The benchmarks run, at tiny sizes. Their times are not judged."""

import json
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import capacity, replay, text, vllm_recipes
from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.cli.gpu_check.deployments import DEPLOYMENTS
from harness.engine import greedy
from harness.lookup import use_this_devices_kernels
from harness.pairs import SHARED
from tests.support.marks import slow


@pytest.fixture(autouse=True)
def at_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published configs")
@pytest.mark.parametrize(
    ("name", "target", "draft"),
    [
        ("qwen3.6-35b-a3b", "nvidia--Qwen3.6-35B-A3B-NVFP4", "z-lab--Qwen3.6-35B-A3B-DFlash"),
        ("qwen3.8-27b", "Qwen--Qwen3.5-27B", "z-lab--Qwen3.8-27B-DFlash2"),
    ],
)
def test_the_hybrids_sizes_are_the_published_ones(name, target, draft, tmp_path):
    deployment, configs = DEPLOYMENTS[name], SHARED / "configs"
    published = json.loads((configs / "targets" / f"{target}.json").read_text())["text_config"]
    for key in deployment.target.keys() - {"rope_parameters"}:
        assert deployment.target[key] == published[key], key
    deployment.save(tmp_path)
    ours, theirs = map(read_draft, (str(tmp_path / "draft"), f"{configs}/drafts/{draft}.json"))
    for key in ("layers", "kv_heads", "head_size", "block_size", "dflash2"):
        assert getattr(ours, key) == getattr(theirs, key), key


@pytest.mark.parametrize(
    ("name", "prefix_caching", "least"),
    [slow("qwen3.6-35b-a3b", True, 4), slow("qwen3.8-27b", False, 2.5)],
)
def test_one_state_holds_several_times_the_built_ins_requests(name, prefix_caching, least):
    ours, theirs = (
        capacity.count_requests(DEPLOYMENTS[name], system, prefix_caching)
        for system in ("full", "built-in")
    )
    assert ours >= least * theirs


@pytest.mark.parametrize("name", ["qwen3.8-27b", slow("qwen3.6-35b-a3b")])
def test_beside_a_connector_it_holds_twice_the_requests(name):
    ours, theirs = (
        capacity.count_requests(DEPLOYMENTS[name], system, True, has_connector=True)
        for system in ("full", "built-in")
    )
    assert ours >= 2 * theirs


@pytest.mark.slow
def test_one_state_holds_more_requests_than_replayssm():
    if not capacity.has_replayssm():
        pytest.skip("this vLLM has no ReplaySSM for Gated DeltaNet")
    ours, replayed, builtin = (
        capacity.count_requests(DEPLOYMENTS["qwen3.8-27b"], system, True)
        for system in ("full", "ReplaySSM", "built-in")
    )
    assert ours > replayed > 1.5 * builtin


@pytest.mark.parametrize("kv_heads", [2, 8], ids=["a smaller draft", "a larger draft"])
def test_a_prompt_sent_twice_hits_at_real_block_sizes(kv_heads):
    """Its last whole state block ends halfway through a block of the draft or the target."""
    full = DEPLOYMENTS["qwen3.6-35b-a3b"]
    layers = {"num_hidden_layers": 2, "layer_types": full.target["layer_types"][2:4]}
    deployment = replace(
        full,
        target=full.target | layers | {"num_attention_heads": 2},
        draft=full.draft | {"heads": 8, "kv_heads": kv_heads, "aux_layer_ids": (0,)},
        draft_layers=1,
    )
    with capacity.started(deployment, "full", max_num_seqs=2) as e:
        kv_block = e.core.vllm_config.cache_config.mamba_block_size
        assert kv_block > 500 and e.core.scheduler.block_size == 2 * kv_block
        prompt, params = [7] * (3 * kv_block + 9), greedy(1, detokenize=False)
        hits = [e.generate([prompt], params)[0].num_cached_tokens for _ in range(2)]
    assert hits == [0, 2 * kv_block]


@pytest.mark.slow
def test_the_step_profile_prints_each_figure(smol_files):
    command = [sys.executable, "-m", "benchmarks.step_profile"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count(" ms") == 6 and "outside kernels" in run.stdout


@pytest.mark.slow
def test_the_text_comparison_passes_right_engines():
    command = [sys.executable, "-m", "benchmarks.text", "--families", "moe", "--jobs", "1"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("| Right.") == 3 and "has checked trees" in run.stdout


@pytest.mark.parametrize(
    "fault",
    [{"error": 0.03}, {"is_greedy": False}, {"agreement": 0.5}, {"tokens_per_step": 1.0}],
    ids=str,
)
def test_the_text_comparison_fails_wrong_ones(fault):
    right = {"error": 0.01, "is_greedy": True, "warnings": []}
    assert not text.faults_of(right, right) and len(text.faults_of(right | fault, right)) == 1


def test_vllms_recipes_are_counted_by_what_they_gain(tmp_path, capsys):
    specs = {
        "Qwen/Qwen3.5-9B": ["--speculative-config.method", "mtp", "--spec-tokens", 1],
        "a/DeepSeek-V4": [
            "--speculative-config",
            '{"method": "dspark", "num_speculative_tokens": 5}',
        ],
        "a/Hy4": ["--speculative-config", '{"method": "dfly"}'],
        "a/New": ["--spec-method", "eagle3", "--spec-tokens", "3"],
        "a/Plain": None,
    }
    with tarfile.open(tmp_path / "vllm.tar.gz", "w:gz") as archive:
        for name, flags in specs.items():
            features = {"spec_decoding": {"args": flags}} if flags else {}
            recipe = {"model": {"model_id": name, "architecture": "moe"}, "features": features}
            (tmp_path / "recipe").write_text(json.dumps(recipe))
            archive.add(tmp_path / "recipe", f"vllm/recipes/models/{name}.yaml")
    vllm_recipes.main([str(tmp_path / "vllm.tar.gz")])
    total, *groups = capsys.readouterr().out.strip().split("\n\n")
    assert total.startswith("3 of 4 ")
    outcomes = {group.split()[-1]: group for group in groups}
    assert "get trees" in outcomes["Qwen3.5-9B"] and "has sparse" in outcomes["DeepSeek-V4"]
    assert "cannot wrap" in outcomes["Hy4"] and "not labelled" in outcomes["New"]


def test_a_replay_counts_each_systems_steps(tmp_path):
    """The answer has 64 tokens after its first, and no token twice."""
    answer = "".join(map(chr, range(200, 264)))
    turns = [{"from": "human", "value": "?"}, {"from": "gpt", "value": answer}]
    (path := tmp_path / "log.jsonl").write_text(
        "\n".join(json.dumps({"Day": day, "conversations": turns}) for day in ("one", "two"))
    )

    def encode(text):
        return list(map(ord, text.replace("<|im_end|>", "$")))

    use_this_devices_kernels()
    heading, *rows = replay.replay(list(replay.read_turns(path, "day", encode)), 15, 1000)
    assert heading.startswith("| Tokens per step | one | two |")
    figures = [row.split(" | ", 1)[1] for row in rows]
    assert figures == ["1.00 | 1.00 |", *["1.00 | 16.00 |"] * 3]
