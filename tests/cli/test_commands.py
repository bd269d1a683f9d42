"""`demo`, `bench` and `check`, through real servers."""

import json
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from dflash_plugin.cli import main
from dflash_plugin.cli.server import Server
from harness.engine import TREES, dflash
from harness.pairs import tiny_pair, wrapped_pair
from tests.support.serving import TINY_FLAGS, WarmServer
from tests.support.warm import ENV

pytestmark = pytest.mark.newer_only
COMMAND = [sys.executable, "-m", "dflash_plugin.cli"]


def interrupt_at(marker, *arguments, env=ENV):
    """Press Ctrl-C once `marker` is printed. Returns the output, having seen every child end."""
    process = subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        env=env,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # A shell's `&` ignores it.
    )
    output = ""
    while marker not in output:
        line = process.stdout.readline()
        assert line, output
        output += line
    children = psutil.Process(process.pid).children(True)
    process.send_signal(signal.SIGINT)
    output += process.communicate(timeout=60)[0]
    alive = psutil.wait_procs(children, 5)[1]
    assert process.returncode == 130 and children
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    return output


@pytest.mark.usefixtures("smol_files")
def test_demo_streams_an_answer_and_leaves_nothing_after_ctrl_c():
    users = {k: v for k, v in ENV.items() if not k.startswith(("OMP_", "VLLM_", "TRITON_"))}
    output = interrupt_at("Timing", "demo", env=users)
    assert "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct" in output
    assert len(output.partition("\n> ")[2].partition("\n")[2].split()) > 30


@pytest.fixture
def deployment(tmp_path, monkeypatch):
    monkeypatch.setattr(Server, "_start_process", WarmServer._start_process)
    pair = tiny_pair("dense")
    (tmp_path / "words.txt").write_text("abcde\nfghABC\nMNk\n")
    flags = shlex.join([*TINY_FLAGS, "--max-model-len", "256"])
    return [
        str(pair.target),
        str(pair.draft),
        f"--serve-args={flags}",
        "--dataset-path",
        str(tmp_path / "words.txt"),
        "--output-len",
        "20",
    ]


def requests_file(folder):
    tool = {"type": "function", "function": {"name": "pick", "parameters": {"type": "object"}}}
    requests = [
        {"prompt": "abcde", "tools": [tool]},
        {"prompt": "fghABC", "temperature": 0.6, "presence_penalty": 0.5},
        {"prompt": "a" * 300},  # Too long.
        {"turns": ["abc", "MNk"], "max_tokens": 9},
        {"prompt": "MNk", "structured_outputs": {"regex": "[a-zA-N]{150}"}},
    ]
    (folder / "requests.json").write_text(json.dumps(requests, indent=0))
    return folder / "requests.json"


@pytest.mark.slow
def test_an_interrupted_bench_keeps_its_finished_rows(deployment, tmp_path):
    arguments = ["--skip", "plain", "ngram", "built-in", "--result-dir", tmp_path, "--repeats", "2"]
    loads = [
        "--max-concurrency",
        "1",
        "4",
        "--temperature",
        "0",
        *(str(i / 100) for i in range(1, 99)),
    ]
    output = interrupt_at("temperature 0.01, run 2", "bench", *deployment, *arguments, *loads)
    report = json.loads((tmp_path / "bench.json").read_text())
    assert report["version"] == 1 and report["hardware"]["cores"] and len(report["runs"]) >= 4
    assert report["runs"][0]["tokens_per_step"] > 1.5
    assert "| 1 | 0 | plugin |" in output and (tmp_path / "bench.png").exists()


def test_bench_gives_the_estimate_and_outlasts_a_bad_peer_and_record(deployment, tmp_path, capsys):
    target, _, *flags = deployment
    flags += ["--skip", "plain", "--result-dir", str(tmp_path), "--repeats", "1"]
    flags += ["--dataset-path", str(requests_file(tmp_path))]
    flags += ["--add", 'ngram={"prompt_lookup_min": 9}']  # Above its most, so it will not start.
    assert main(["bench", target, *flags, "--output-len", "100", "--top-p", "0.9"]) == 0
    report, said = json.loads((tmp_path / "bench.json").read_text()), capsys.readouterr().err
    (run,), (note,), (place,) = report["runs"], report["notes"], report["skipped_records"]
    assert "Going on without ngram" in said and "prompt_lookup_min" in note
    assert re.search(rf"Skipping {place}: .* 256 tokens", said) and "Skipped 1 of the" in said
    assert re.search(r"requests.json, line \d+$", place) and run["requests"] == 5
    assert run["system"] == "plugin" and "model" not in run["speculative_config"]
    assert run["tokens_per_step"] > 1.2 and run["top_p"] == 0.9
    assert f"| {run['estimated_speed_up']:.2f}x |" in (tmp_path / "bench.md").read_text()


@pytest.mark.slow
def test_bench_runs_suffix_beside_a_history_and_lets_neither_see_a_prompt_twice(
    deployment, capsys, tmp_path
):
    target, _, *flags = deployment
    options = {"speculator_options": {"history_tokens": 9000, "budget": "fixed"}}
    flags += ["--skip", "plain", "ngram", "--result-dir", str(tmp_path), "--repeats", "2"]
    command = ["bench", target, *flags, "--speculative-config", json.dumps(options)]
    assert main([*command, "--max-concurrency", "4"]) != 0
    assert "is 4, but there are 3 prompts" in capsys.readouterr().err
    assert main(command) == 0
    runs = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert [run["speculative_config"]["method"] for run in runs] == ["dflash"] * 2 + ["suffix"] * 2
    for first, second in (runs[:2], runs[2:]):
        assert first["tokens_per_step"] == second["tokens_per_step"] > 1


def test_check_replays_whole_requests_with_no_draft(deployment, capsys, tmp_path):
    target, _, *flags = deployment
    flags += ["--dataset-path", str(requests_file(tmp_path)), "--margin", "0.0002"]
    assert main(["check", target, *flags]) == 0
    output, said = capsys.readouterr()
    assert "6 identical, 0 near-ties, 0 faults." in output and "a margin up to 0.0002" in output
    assert re.search(r"Skipping .*json, line \d+: .* 256 tokens", said) and "Skipped 1 of" in said


def test_a_running_server_is_measured_by_turn_and_takes_what_a_dry_run_passes(
    deployment, capsys, tmp_path, monkeypatch
):
    target, draft, serve_args, *_ = deployment
    talk = [{"role": role, "content": "abcdefgh" * 4} for role in ("user", "assistant") * 3]
    records = [
        {"messages": talk},
        {"prompt": "abc", "max_tokens": 999},
        {"prompt": "abc", "structured_outputs": {"regex": "(a"}},
        {"prompt": "abc", "logit_bias": {"999999": 1}},
        {"messages": [{"role": "user", "content": [{"type": "hologram"}]}]},
        {"turns": ["abc", "MNk"]},
    ]
    lines = (json.dumps({"max_tokens": 20} | record) for record in records)
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    flags = ["--dataset-path", str(tmp_path / "a.jsonl"), "--turn-by-turn"]
    assert main(["bench", target, serve_args, *flags, "--dry-run"]) == 0
    output, said = capsys.readouterr()
    assert [len(json.loads(line)["messages"]) for line in output.splitlines()] == [1, 3, 5, 1, 3]
    assert re.findall(r"Skipping .*, line (\d)", said) == list("2345")

    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("OPENAI_API_KEY", "another service's")
    with Server(target, dflash(draft, TREES), shlex.split(serve_args.partition("=")[2])) as server:
        flags += [
            "--base-url",
            f"{server.url}/v1/",
            "--result-dir",
            str(tmp_path),
            "--repeats",
            "2",
        ]
        assert main(["bench", "other", *flags]) == 2
        assert "does not serve 'other'" in capsys.readouterr().err
        assert main(["bench", *flags]) == 0
        hits, drafts = server.metrics("prefix_cache_hits_total", "spec_decode_num_drafts_total")
    output, said = capsys.readouterr()
    assert re.findall(r"Skipping .*, line (\d)", said) == list("2345")
    saved = (tmp_path / "bench.json").read_text()
    off, on = json.loads(saved)["runs"][:2]
    assert off["requests"] == on["requests"] == 5 and "secret" not in saved
    assert off["tokens_per_step"] == 1 and on["tokens_per_step"] > 1.5 and drafts
    # Each of the four runs hits only what its own earlier turns have left.
    assert 0 < hits <= 4 * (32 + 96 + 64)
    assert "not quite plain decoding" in output and "may not run the plugin" not in output
    assert re.search(r"\| speculation off \| [^|]+ \| 1.00x", output)


def test_check_catches_a_verifier_that_accepts_anything(deployment, capsys):
    fault = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 5}
    assert main(["check", *deployment, "--speculative-config", json.dumps(fault)]) == 1
    assert "FAULT" in (output := capsys.readouterr().out) and "In float32" in output


def test_check_compares_a_wrapped_draft_with_vllms_own(deployment, capsys, tmp_path):
    """vLLM tells the method from the draft, and so does the command."""
    (target, _, *flags), config = deployment, wrapped_pair("eagle3", "dense").config
    flags += ["--speculative-config", json.dumps(config | {"method": None}), "--output-len", "100"]
    assert main(["check", target, *flags]) == 0
    output = capsys.readouterr().out
    own, ours = map(float, re.search(r"at (\S+) tokens per step.*at (\S+):", output).groups())
    assert "vLLM's own eagle3: 3 identical" in output and ":\n3 identical" in output and ours > own


@pytest.mark.slow
def test_bench_runs_a_targets_own_mtp_with_and_without_the_key(deployment, tmp_path):
    pair, flags = wrapped_pair("mtp", "mla"), deployment[2:]
    flags += ["--skip", "plain", "ngram", "--result-dir", str(tmp_path), "--repeats", "1"]
    flags += ["--speculative-config", json.dumps(pair.config)]
    assert main(["bench", str(pair.target), *flags]) == 0
    own, ours = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert own["speculative_config"] == pair.config
    assert ours["speculative_config"] == pair.with_key({"preset": "full"})
    assert ours["tokens_per_step"] > own["tokens_per_step"] > 1
