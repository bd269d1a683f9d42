"""`demo`, `bench`, `check` and the recipes, through real servers."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import pytest

from dflash_plugin.cli import main
from tests.support.oracles import assert_greedy
from tests.support.pairs import tiny_pair
from tests.support.serving import ROOT, TINY_FLAGS
from tests.support.tiny_models import prompts

COMMAND = [sys.executable, "-m", "dflash_plugin.cli"]
ENV = {k: v for k, v in os.environ.items() if k != "VLLM_ENABLE_V1_MULTIPROCESSING"}
ENV["PATH"] = f"{Path(sys.executable).parent}:{ENV['PATH']}"
RECIPES = sorted(path for path in (ROOT / "recipes").glob("*.sh") if "\nserve " in path.read_text())


def interrupt_at(marker, *arguments, env=ENV):
    """Press Ctrl-C once `marker` is printed. Returns the output, having seen every child end."""
    process = subprocess.Popen(
        [*COMMAND, *map(str, arguments)], env=env, stdout=subprocess.PIPE, text=True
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
def deployment(tmp_path):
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


def test_bench_with_no_draft_reports_the_budgets_estimate(deployment, tmp_path):
    target, _, *flags = deployment
    flags += ["--skip", "plain", "ngram", "--result-dir", str(tmp_path), "--repeats", "1"]
    assert main(["bench", target, *flags, "--output-len", "150", "--top-p", "0.9"]) == 0
    (run,) = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert run["system"] == "plugin" and "model" not in run["speculative_config"]
    assert run["tokens_per_step"] > 1.2 and run["top_p"] == 0.9
    assert f"| {run['estimated_speed_up']:.2f}x |" in (tmp_path / "bench.md").read_text()


def test_check_with_no_draft(deployment, capsys):
    target, _, *flags = deployment
    assert main(["check", target, *flags]) == 0
    assert "FAULT" not in (output := capsys.readouterr().out) and "identical" in output


def test_check_catches_a_verifier_that_accepts_anything(deployment, capsys):
    fault = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 5}
    assert main(["check", *deployment, "--speculative-config", json.dumps(fault)]) == 1
    assert "FAULT" in (output := capsys.readouterr().out) and "In float32" in output


def dry_run(recipe, *arguments, **env):
    run = subprocess.run(
        [recipe, "--dry-run", *arguments], env=ENV | env, capture_output=True, text=True, check=True
    )
    return [shlex.split(line) for line in run.stdout.splitlines()]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipes_arguments_pass_vllms_parser(recipe):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    awkward = "my 'own' \"$draft\""
    check, serve = dry_run(recipe, "--served-model-name", "a b", DRAFT=awkward)
    ServeSubcommand().subparser_init((parser := FlexibleArgumentParser()).add_subparsers())
    parsed = parser.parse_args(serve[1:])
    assert parsed.speculative_config["model"] == check[
        -1
    ] == awkward and parsed.served_model_name == ["a b"]
    assert ("--require-gpu" in check) == (recipe.stem != "cpu")
    assert all(
        f"# {topic}" in recipe.read_text() for topic in ("Hardware", "Thinking", "Flags", "Run")
    )


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="there is a GPU")
def test_a_gpu_recipe_refuses_the_cpu():
    pair = tiny_pair("dense")
    env = ENV | {"TARGET": str(pair.target), "DRAFT": str(pair.draft)}
    run = subprocess.run(
        [ROOT / "recipes" / "qwen3-8b.sh"], env=env, capture_output=True, text=True
    )
    assert run.returncode == 1 and "There is no GPU" in run.stdout


TOOL = {
    "type": "function",
    "function": {
        "name": "pick",
        "parameters": {
            "type": "object",
            "properties": {"a": {"enum": ["abcd", "efg"]}},
            "required": ["a"],
            "additionalProperties": False,
        },
    },
}
FAMILY_RECIPES = {
    "dense": ("qwen3-8b", "--enable-auto-tool-choice", "--tool-call-parser", "pythonic"),
    "moe": ("qwen3-coder-30b-a3b",),
    "hybrid_moe": ("qwen3.6-35b-a3b",),
    "mla": ("deepseek-v3",),
    "kimi": ("kimi-k2.5-tp", "--language-model-only", "--reasoning-parser", ""),
}


@pytest.mark.parametrize("family", FAMILY_RECIPES)
def test_a_recipe_serves_an_openai_client_with_its_tiny_pair(family, tmp_path):
    from types import SimpleNamespace

    pair, (name, *flags) = tiny_pair(family), FAMILY_RECIPES[family]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = ENV | {"TARGET": str(pair.target), "DRAFT": str(pair.draft), "DFLASH_RECIPE_TEST": "1"}
    flags += [
        *TINY_FLAGS,
        "--tensor-parallel-size",
        "1",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(
            [ROOT / "recipes" / f"{name}.sh", *flags],
            env=env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        while "Application startup complete" not in (text := (tmp_path / "log").read_text()):
            assert process.poll() is None, text[-5000:]
            time.sleep(0.3)
        assert "dflash-plugin active" in text
        client, (prompt,) = (
            openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none"),
            prompts(12),
        )
        ask = {"model": str(pair.target), "prompt": prompt, "temperature": 0, "max_tokens": 30}
        whole = client.completions.create(**ask, extra_body={"return_token_ids": True}).choices[0]
        answer = SimpleNamespace(token_ids=whole.token_ids, logprobs=None)
        assert_greedy(pair.text_model, SimpleNamespace(prompt_token_ids=prompt, outputs=[answer]))

        stop = whole.text[11:13]
        *chunks, last = client.completions.create(
            **ask, stop=stop, stream=True, stream_options={"include_usage": True}
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text.partition(stop)[0]
        assert last.usage.completion_tokens == whole.text.index(stop) + 2
        if family == "dense":
            reply = client.chat.completions.create(
                model=ask["model"], messages=[{"role": "user", "content": "abc"}], temperature=0,
                max_tokens=150, tools=[TOOL],
                tool_choice={"type": "function", "function": {"name": "pick"}},
            )  # fmt: skip
            assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments)["a"] in (
                "abcd",
                "efg",
            )
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
