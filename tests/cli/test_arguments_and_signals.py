"""Bad arguments, `--version`, signals and ports."""

import json
import signal
import socket
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import psutil
import pytest

from dflash_plugin.cli import main
from dflash_plugin.cli.server import reserve_port
from dflash_plugin.cli.speculative import speculative_settings
from harness.pairs import tiny_pair

NOHUP = ["nohup", sys.executable, "-m", "dflash_plugin.cli"]


def exit_code(*arguments):
    try:
        return main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code


def test_version(capsys):
    assert exit_code("--version") == 0
    assert capsys.readouterr().out == f"dflash-plugin {metadata.version('dflash-plugin')}\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--add", 'x={"tree_nodes":3}'], 'Write {"speculator_options": {"tree_nodes": 3}}'),
        (["--add", 'x={"speculater_options":{}}'], "Did you mean 'speculator_options'?"),
        (["--speculative-config", '{"speculator_option":{}}'], "Did you mean 'speculator_options'"),
        (["--add", 'x={"speculator_options":{"tree_nodes":-1}}'], "tree_nodes"),
        (["--add", 'x={"speculator_options":3}'], "must be a JSON object"),
        (["--add", 'x={"num_speculative_tokens":0}'], "greater than 0"),
        (["--add", 'x={"num_speculative_tokens":999}'], "the most is 255"),
        (["--add", 'x={"method":"dflsh"}'], "Unknown speculative method"),
        (["--add", 'built-in x={"model":null}'], "has no draft"),
        (["--add", 'x={"model":null,"speculator_options":{"lookup":false}}'], "has no draft"),
        (["--top-p", "0"], "above 0 and up to 1"),
        (["--add", 'ngram 2={"speculator_options":{}}'], "takes no speculator_options"),
        (["--add", 'built-in={"speculator_options":{}}'], "takes no speculator_options"),
        (["--skip", "plane"], "the systems are plain, ngram"),
        (["--skip", "plain", "ngram", "built-in", "plugin"], "leaves nothing to run"),
    ],
)
def test_bad_bench_arguments_exit_with_2_before_any_server(flags, message, tmp_path, capsys):
    pair = tiny_pair("dense")
    capsys.readouterr()  # Its first use trains the draft.
    assert exit_code("bench", pair.target, pair.draft, "--result-dir", tmp_path, *flags) == 2
    printed = capsys.readouterr()
    assert message in printed.err and "vllm serve" not in printed.out


@pytest.mark.parametrize(
    "flags", [["bench", "--add", "x={}"], ["check", "--speculative-config", "{}"]]
)
def test_another_draft_is_checked_before_any_server(flags, capsys):
    pair, (command, flag, value) = tiny_pair("dense"), flags
    capsys.readouterr()  # Its first use trains the draft.
    value = value.replace("{}", '{"model": "./nowhere"}')
    assert exit_code(command, pair.target, pair.draft, flag, value) == 1
    printed = capsys.readouterr()
    assert "'./nowhere' does not exist" in printed.err and "vllm serve" not in printed.out


def test_what_vllm_takes_passes():
    given = {"attention_backend": "TRITON_ATTN", "speculator_options": {"tree_nodes": 3}}
    settings = speculative_settings(json.dumps(given | {"num-speculative-tokens": 3}))
    assert settings == given | {"num_speculative_tokens": 3}


def test_under_nohup_distill_carries_on_after_a_hang_up(tmp_path):
    flags = ["--out", tmp_path / "d", "--num-prompts", "8", "--output-len", "8", "--steps", "2"]
    command = [*NOHUP, "distill", tiny_pair("dense").target, *flags, "--kind", "dflash"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        while not (tmp_path / "d.work").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 0 and (tmp_path / "d" / "model.safetensors").exists()


def test_under_nohup_a_server_outlives_a_hang_up_and_still_ends_with_its_command():
    pair = tiny_pair("dense")
    command = [*NOHUP, "check", pair.target, pair.draft]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            servers, parent = [], psutil.Process(process.pid)
            while not servers:
                assert process.poll() is None
                time.sleep(0.05)
                servers = [child for child in parent.children() if "serve" in child.cmdline()]
            for each in (parent, *servers):
                each.send_signal(signal.SIGHUP)
            time.sleep(1)
            assert process.poll() is None and servers[0].status() != psutil.STATUS_ZOMBIE
        finally:
            process.terminate()
    assert process.returncode == 130 and not servers[0].is_running()


def test_a_reserved_port_is_taken_until_its_server_listens():
    with reserve_port() as reservation:
        address = reservation.getsockname()
        with socket.socket() as client, pytest.raises(OSError, match="already in use"):
            client.bind(address)
        with socket.create_server(address), socket.create_connection(address) as client:
            assert client.getpeername() == address
