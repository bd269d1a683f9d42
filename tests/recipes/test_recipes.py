"""Each serving recipe, as written, with a tiny model in place of its own."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from types import SimpleNamespace

import openai
import pytest

from dflash_plugin.cli import main
from harness.oracles import assert_greedy
from harness.pairs import mla_draft, tiny_pair, wrapped_pair
from harness.tiny_models import DEPTH, VOCAB, prompts
from tests.support.marks import slow
from tests.support.recipes import RECIPES, dry_run, flags_for_full, header_lines, vllms_parser
from tests.support.serving import TINY_FLAGS, complete, free_port
from tests.support.split import Proxy
from tests.support.warm import ENV, WarmProcess


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_arguments_pass_vllms_parser(name):
    awkward = "my 'own' \"$draft\""
    check, serve = dry_run(name, "--served-model-name", "a b", *flags_for_full(name), DRAFT=awkward)
    parsed = vllms_parser().parse_args(serve[1:])
    assert parsed.speculative_config["model"] == awkward and check[-len(serve) :] == serve
    assert parsed.speculative_config["speculator_options"] == {"preset": "full"}
    assert parsed.served_model_name == ["a b"]
    assert ("--require-gpu" in check) == parsed.enable_auto_tool_choice == (name != "cpu")
    assert all(header_lines(name, topic) for topic in ("Hardware", "Thinking", "Flags", "Run"))


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "cpu"])
def test_a_recipes_recommended_draft_takes_the_place_of_its_own(name):
    (line,) = header_lines(name, "Recommended draft")
    if line.startswith("none"):
        assert name in ("qwen3-8b", "qwen3-coder-30b-a3b", "kimi-k2.5-two-nodes")
        return
    script, *flags = shlex.split(line)
    (check, serve), given = dry_run(name, *flags), json.loads(flags[-1])
    assert script == f"recipes/{name}.sh" and given["speculator_options"] == {"preset": "full"}
    assert vllms_parser().parse_args(serve[1:]).speculative_config == given
    assert check[-len(serve) :] == serve


@pytest.mark.newer_only
def test_a_recipe_serves_its_targets_own_mtp(tmp_path):
    pair, log = wrapped_pair("mtp", "hybrid"), tmp_path / "log"
    flags = shlex.split(header_lines("qwen3.8-27b-dflash2", "Recommended draft")[0])[1:]
    env = {"TARGET": str(with_markers(pair.target, tmp_path / "target"))}
    with client_of("qwen3.8-27b-dflash2", flags, env, log) as client:
        assert "active: MTP" in log.read_text() and "it verifies trees" in log.read_text()
        assert_completes_and_streams(client, pair)


@pytest.mark.parametrize(
    "flags",
    [
        ["-sc", '{"num-speculative-tokens": 3, "speculator_options": {"tree_nodes": 9}}'],
        [
            '--speculative_config={"num_speculative_tokens": 3}',
            "-sc.speculator_options.tree_nodes=9",
        ],
        [
            *("--speculative-config.speculator_options.tree_nodes", "9"),
            *("--speculative-config.num_speculative_tokens", "3"),
        ],
    ],
)
def test_a_users_settings_are_merged_however_they_are_written(flags):
    check, serve = dry_run("deepseek-v3", *flags, "-tp", "4")
    parsed, options = vllms_parser().parse_args(serve[1:]), {"lookup": True, "tree_nodes": 9}
    expected = {"method": "dflash", "num_speculative_tokens": 3, "speculator_options": options}
    assert parsed.speculative_config == expected and parsed.tensor_parallel_size == 4
    assert check[-len(serve) :] == serve


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="there is a GPU")
@pytest.mark.parametrize(
    ("name", "flags", "status", "cause"),
    [
        ("qwen3-8b", [], 1, "There is no GPU"),
        ("qwen3-8b", ["-sc", "{preset: full}"], 2, "it must be a JSON object"),
        ("qwen3-8b", ["-sc.speculator_options.presett", "full"], 2, "Did you mean 'preset'"),
        ("kimi-k2.5-two-nodes", [], 1, "MASTER_ADDR: set it"),
        ("kimi-k2.5-split", [], 2, "ROLE is ''; set it to prefill or decode"),
    ],
)
@pytest.mark.newer_only
def test_a_recipe_stops_before_vllm_starts(name, flags, status, cause):
    pair = tiny_pair("dense")
    env = ENV | {"TARGET": str(pair.target), "DRAFT": str(pair.draft), "MASTER_ADDR": ""}
    env |= {"ROLE": "", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
    run = subprocess.run([RECIPES[name], *flags], env=env, capture_output=True, text=True)
    assert run.returncode == status and cause in run.stdout + run.stderr


TEXT_ONLY = "--language-model-only"
# The CPU platform lacks Kimi-K3's KDA and DeepSeek-V4's sparse attention, so MLA stands in.
TINY_MODELS = {
    "cpu": ("dense",),
    "deepseek-v3": ("mla",),
    "deepseek-v4-flash": ("mla", "--kv-cache-dtype", "auto"),
    "gemma-4-31b": ("window", "--reasoning-parser", "qwen3"),
    "glm-5.3": ("mla", "--kv-cache-dtype", "auto"),
    "gpt-oss-20b": ("window", "--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"),
    "kimi-k2.5-dp-ep": ("kimi", TEXT_ONLY, "-dp", "2", "--api-server-count", "1"),
    "kimi-k2.5-tp": ("kimi", TEXT_ONLY),
    "kimi-k2.5-two-nodes": ("kimi", TEXT_ONLY),
    "kimi-k3": ("mla",),
    "qwen3-8b": ("dense",),
    "qwen3-coder-30b-a3b": ("moe",),
    "qwen3.5-397b-a17b": ("hybrid_moe",),
    "qwen3.6-35b-a3b": ("hybrid_moe",),
    "qwen3.8-27b-dflash2": ("hybrid",),
    "qwen3.8-27b-one-card": ("hybrid",),
}
LIKE_ANOTHER = ("glm-5.3", "gpt-oss-20b", "qwen3.8-27b-one-card")  # On its tiny model.
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    *(f"<\uff5ctool\u2581{x}\u2581{y}\uff5c>" for x in ("calls", "call") for y in ("begin", "end")),
]
ARGUMENTS = {
    "type": "object",
    "properties": {"a": {"enum": ["abcd", "efg"]}},
    "required": ["a"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "pick", "parameters": ARGUMENTS, "strict": True}}


def with_markers(target, folder):
    """A copy whose spare tokens are those that the parsers look for."""
    shutil.copytree(target, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for index, marker in enumerate(MARKERS, VOCAB - len(MARKERS)):
        vocabulary[marker] = vocabulary.pop(f"<{index}>")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def start_recipe(name, flags, env, log):
    """One recipe runs as a user runs it. For the others, the commands that it prints are run."""
    if name == "cpu" and "plain" in flags:
        with log.open("a") as file:
            command = [RECIPES[name], *flags]
            return subprocess.Popen(
                command, env=ENV | env, stdout=file, stderr=file, start_new_session=True
            )
    check, serve = dry_run(name, *flags, **env)
    with log.open("a") as file, redirect_stdout(file):
        assert main(check[1:]) == 0, log.read_text()
    return WarmProcess("vllm.entrypoints.cli.main", serve[1:], env, log)


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def client_of(name, flags, env, log):
    port = free_port()
    flags = [*flags, *TINY_FLAGS, "-tp", "1", "--master-port", free_port()]
    flags += ["--host", "127.0.0.1", "--port", port, "--served-model-name", "tiny"]
    flags += ["--max-num-batched-tokens", "512", "-sc.num_speculative_tokens", str(DEPTH)]
    env = env | {"DFLASH_RECIPE_TEST": "1", "MASTER_ADDR": "127.0.0.1"}
    log.touch()
    with ExitStack() as stack:
        nodes = []
        for rank in ["0", "1"] if "two-nodes" in name else ["0"]:
            nodes.append(start_recipe(name, flags, env | {"NODE_RANK": rank}, log))
            stack.callback(stop, nodes[-1])
        while "Application startup complete" not in (text := log.read_text()):
            assert all(node.poll() is None for node in nodes), text[-5000:]
            time.sleep(0.1)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


def assert_answered_greedily(pair, prompt, choice):
    answer = SimpleNamespace(token_ids=choice.token_ids, logprobs=None)
    assert_greedy(pair.text_model, SimpleNamespace(prompt_token_ids=prompt, outputs=[answer]))


def assert_completes_and_streams(client, pair):
    (prompt,) = prompts(12)
    ask = {"model": "tiny", "prompt": prompt, "temperature": 0, "max_tokens": 30}
    whole = client.completions.create(**ask, extra_body={"return_token_ids": True}).choices[0]
    assert_answered_greedily(pair, prompt, whole)
    stop = whole.text[11:13]
    *chunks, last = client.completions.create(
        **ask, stop=stop, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text.partition(stop)[0]
    assert last.usage.completion_tokens == whole.text.index(stop) + 2


def ask_with_a_tool(client, tool_choice, tokens):
    return client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "abc"}],
        temperature=0,
        max_tokens=tokens,
        tools=[TOOL],
        tool_choice=tool_choice,
        extra_body={"return_token_ids": True},
    )


@pytest.mark.timeout(420)
@pytest.mark.parametrize("is_full", [slow(False), True], ids=["as_written", "full"])
@pytest.mark.parametrize("name", [slow(x) if x in LIKE_ANOTHER else x for x in TINY_MODELS])
@pytest.mark.newer_only
def test_a_recipe_serves_an_openai_client(name, is_full, tmp_path):
    family, *flags = TINY_MODELS[name]
    pair, log = tiny_pair(family), tmp_path / "log"
    env = {"TARGET": str(with_markers(pair.target, tmp_path / "target"))}
    if name != "deepseek-v3":
        env["DRAFT"] = str(mla_draft() if name == "kimi-k3" else pair.draft)
    if name == "deepseek-v4-flash":  # Its own template is longer than the tiny model's texts.
        flags += ["--tokenizer-mode", "auto"]
    # The CPU's default is the full preset, and a GPU's the plain one.
    flags += flags_for_full(name) if is_full else ["-sc.speculator_options.preset", "plain"]
    with client_of(name, flags, env, log) as client:
        said = log.read_text()
        has_trees = is_full and "two-nodes" not in name
        assert "dflash-plugin active" in said
        assert ("has checked trees" in said) == ("it verifies trees" in said) == has_trees
        assert_completes_and_streams(client, pair)
        if name != "cpu":
            reply = ask_with_a_tool(client, "auto", 12)
            assert_answered_greedily(pair, reply.prompt_token_ids, reply.choices[0])
        if name == "qwen3-8b":
            reply = ask_with_a_tool(client, {"type": "function", "function": {"name": "pick"}}, 150)
            (call,) = reply.choices[0].message.tool_calls
            assert json.loads(call.function.arguments)["a"] in ("abcd", "efg")


def test_every_serving_recipe_is_started():
    assert RECIPES.keys() == {*TINY_MODELS, "kimi-k2.5-split"}


@pytest.mark.newer_only
def test_the_split_recipe_serves_through_nixl(tmp_path):
    pair = tiny_pair("kimi")
    env = {"TARGET": str(with_markers(pair.target, tmp_path / "target")), "DRAFT": str(pair.draft)}
    env |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    flags = [TEXT_ONLY, "-dp", "1", *flags_for_full("kimi-k2.5-split")]
    with ExitStack() as stack:
        sides = []
        for role in ("prefill", "decode"):
            own = env | {"ROLE": role, "VLLM_NIXL_SIDE_CHANNEL_PORT": free_port()}
            client = stack.enter_context(client_of("kimi-k2.5-split", flags, own, tmp_path / role))
            sides.append(SimpleNamespace(post=partial(post, client)))
        with Proxy(*sides) as proxy:
            assert_greedy(pair.text_model, complete(proxy, prompts(70)[0]))
    assert "only stores the draft's context" in (tmp_path / "prefill").read_text()
    decoded = (tmp_path / "decode").read_text()
    assert "has checked trees" in decoded and "NIXL compatibility check passed" in decoded


def post(client, path, body):
    return client.post(path.removeprefix("/v1"), cast_to=object, body=body)


@pytest.mark.parametrize("name", ["qwen3-8b", "recipes/Qwen3-8B.sh"])
def test_a_printed_recipe_runs_anywhere(name, capsys, tmp_path):
    assert main(["recipe", name]) == 0
    (tmp_path / "serve.sh").write_text(capsys.readouterr().out)
    command = ["bash", "serve.sh", "--dry-run"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=ENV, text=True)
    assert list(map(shlex.split, printed.splitlines())) == dry_run("qwen3-8b")


def test_the_recipes_are_listed_and_a_wrong_name_is_mended(capsys):
    assert main(["recipe"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert set(listed) == {*RECIPES, "bundled-draft"}
    assert main(["recipe", "qwen3-8"]) == 2
    assert "Did you mean qwen3-8b?" in capsys.readouterr().err
