"""`dflash-plugin distill`: bad input, kills, limits and several processes."""

import json
import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from dflash_plugin.checkpoint.stored import read_safetensors
from dflash_plugin.cli import main
from dflash_plugin.distill.workspace import Workspace
from harness.pairs import tiny_pair
from harness.tiny_models import conversations
from tests.support.disks import files_of_at_most

SMALL = ["--output-len", "16", "--max-num-seqs", "16", "--anchors", "8", "--save-every", "0"]
# Dies as by SIGKILL, just before the n-th call of something that changes a folder.
KILLED = """
import os, sys
import dflash_plugin.distill.run
from dflash_plugin.cli import main

def die_at(count):
    def hook(event, arguments):
        nonlocal count
        if event in ("os.rename", "os.remove", "os.rmdir") and "draft" in str(arguments[0]):
            count -= 1
            if count < 0:
                os._exit(9)
    sys.addaudithook(hook)

for count in range(100):
    if not (child := os.fork()):
        die_at(count)
        os._exit(main([*sys.argv[2:], "--out", f"{sys.argv[1]}/{count}/draft"]))
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != 9:
        break
"""
# The command, but each rank also saves its losses and the weights that it ends with.
KEEPS_WEIGHTS = """
import os, sys, torch
from dflash_plugin.cli import main
from dflash_plugin.distill import training

loss, kept = training._loss, {"losses": []}

def noted(student, *arguments):
    result = loss(student, *arguments)
    kept["weights"] = student.weights
    kept["losses"].append(result.item())
    return result

training._loss = noted
status = main(sys.argv[1:])
torch.save(kept, f"{os.path.dirname(__file__)}/rank-{os.environ['RANK']}.pt")
sys.exit(status)
"""


def write_prompts(path, count):
    path.write_text("".join(json.dumps(body) + "\n" for _, body in conversations(count)))


@pytest.fixture
def data(tmp_path):
    write_prompts(path := tmp_path / "prompts.jsonl", 30)
    return path


@pytest.fixture
def command(data):
    return ["distill", str(tiny_pair("dense").target), "--dataset-path", str(data), *SMALL]


def facts(folder):
    return json.loads((folder / "README.md").read_text().partition("```json")[2].strip("`\n"))


@pytest.mark.slow
def test_a_run_killed_at_any_write_resumes_to_the_same_draft(command, tmp_path):
    command += ["--steps", "2", "--draft-config", '{"num_hidden_layers": 2}']
    subprocess.run([sys.executable, "-c", KILLED, tmp_path, *command], check=True)
    *killed, whole = sorted(tmp_path.glob("[0-9]*"), key=lambda path: int(path.name))
    expected = load_file(whole / "draft" / "model.safetensors")
    assert len(killed) > 12
    for folder in killed:
        is_done = not any(folder.glob("draft.work/*")) and (folder / "draft").exists()
        if (folder / "draft").exists():
            read_safetensors(str(folder / "draft"))
        if not is_done:
            assert main([*command, "--out", str(folder / "draft")]) == 0
            assert [path.name for path in folder.iterdir()] == ["draft"]
        torch.testing.assert_close(load_file(folder / "draft" / "model.safetensors"), expected)


def test_two_processes_train_what_one_does_with_twice_the_batch(command, data, tmp_path):
    write_prompts(data, 400)  # On one held-out answer, a single step moves the figure by a quarter.
    command += ["--steps", "40", "--kind", "dflash", "--save-every", "60"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    two, one = tmp_path / "two", tmp_path / "one"
    (script := tmp_path / "script.py").write_text(KEEPS_WEIGHTS)
    subprocess.run([*launcher, *local, script, *command, "--out", two], check=True)
    leader, follower = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1))
    assert leader["losses"] != follower["losses"]  # Each has read its own answers.
    torch.testing.assert_close(leader["weights"], follower["weights"], rtol=0, atol=0)
    assert main([*command, "--out", str(one), "--batch-size", "8"]) == 0
    first, second = facts(one), facts(two)
    for figure in ("tokens_per_step", "tokens_per_step_with_lookup"):
        assert second.pop(figure) == pytest.approx(first.pop(figure), rel=0.2)
    assert first == second and not (tmp_path / "two.work").exists()


@pytest.mark.parametrize(("room", "file"), [(3_000, "answers-"), (600_000, "training.pt")])
def test_a_write_that_finds_no_room_is_named_and_can_be_resumed(
    room, file, command, tmp_path, capsys
):
    command += ["--steps", "2", "--out", str(tmp_path / "draft")]
    with files_of_at_most(room):
        assert main(command) == 1
    assert re.search(f"Cannot write .*{file}", capsys.readouterr().err)
    assert main(command) == 0


def plant_clock(monkeypatch):
    """Each reading moves it on: by a second in training, and by less while the target answers."""
    clock = SimpleNamespace(seconds=0.0)

    def read(tick):
        clock.seconds += tick
        return clock.seconds

    for module in ("answering", "collecting", "progress", "run", "training"):
        monotonic = partial(read, 1 if module == "training" else 0.02)
        planted = SimpleNamespace(monotonic=monotonic)
        monkeypatch.setattr(f"dflash_plugin.distill.{module}.time", planted)
    return clock


def test_with_no_data_it_stops_at_the_time_limit_and_writes_a_card(tmp_path, capsys, monkeypatch):
    out, clock = tmp_path / "my `$draft'", plant_clock(monkeypatch)
    arguments = [
        "--time-limit",
        "0.6",
        "--steps",
        "1000000",
        "--dtype",
        "bfloat16",
        "--cache-gb",
        "0",
    ]
    assert (
        main(["distill", str(tiny_pair("dense").target), "--out", str(out), *SMALL, *arguments])
        == 0
    )
    assert 30 < clock.seconds < 40
    printed, card = capsys.readouterr(), facts(out)
    assert re.search(r"\d\.\d\d tokens per step on \d+ held-out", printed.out)
    assert "At this pace the time buys about" in printed.out
    answers, tokens = re.findall(r"(\d+) answers \[.*?, ([\d,]+) answer tokens", printed.err)[-1]
    assert int(answers) == card["training_prompts"] + card["held_out_prompts"]
    assert int(tokens.replace(",", "")) == card["answer_tokens"] + card["held_out_tokens"]
    assert card["held_out_prompts"] <= 0.2 * int(answers)
    assert facts(out)["prompts"] == "written by the target" and facts(out)["target"] == "dense"
    assert "dflash" in ModelCard.load(out / "README.md").data.tags
    assert read_safetensors(str(out)).spec.dflash2


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", [], "has no prompts"),
        ('"abc"\n{"problem": "a"}\n', [], "line 2: it has no prompt among 'problem'"),
        ('"abc"\n\n{"prompt": "a\n', [], "line 3: it is not valid JSON"),
        ('[\n"abc",\n 7]', [], "line 3: it has no prompt"),
        ('"abc"\n"%s"\n' % ("a" * 255), ["--no-skip-overlong"], "line 2 has 255 tokens"),
        ('"abc"\n"%s"\n' % ("a" * 255), ["--skip-overlong"], r"Too few different prompts \(1\)"),
        ('"abc"\n"%s"\n' % ("a" * 255), [], r"line 2: its 255 tokens.*\nSkipped 1 of the records"),
        (
            '"abc"\n{"messages": [{"role": "user", "content": [{"type": "x"}]}]}',
            [],
            "2: it does not",
        ),
        ('"abc"\n"abc"\n', [], r"Too few different prompts \(1\)"),
        (None, ["--draft-config", '{"target_layer_ids": [9]}'], "reads layer 9"),
        (None, ["--init", "./nowhere"], "does not exist"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(content, flags, message, command, data, capsys):
    if content is not None:
        data.write_text(content)
    assert main([*command, "--out", str(data.parent / "draft"), *flags]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert list(data.parent.iterdir()) == [data]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--draft-config", '{"layers": 2}'], "has 'layers'. It takes num_hidden_layers"),
        (["--draft-config", '{"block_size": 0}'], "block_size"),
        (["--draft-config", '{"kv_lora_rank": 8}'], 'needs "attention_mode": "mla"'),
        (["--init", "a", "--kind", "dflash"], "--init keeps its draft's shape"),
        (["--work-dir", "draft/work"], "lies in --out"),
    ],
)
def test_bad_flags_exit_with_2(flags, message, command, data, capsys, monkeypatch):
    monkeypatch.chdir(data.parent)
    assert main([*command, "--out", "draft", *flags]) == 2
    assert message in capsys.readouterr().err
    assert list(data.parent.iterdir()) == [data]


def test_nothing_of_the_users_is_lost_or_mixed(command, tmp_path, capsys):
    work, out = tmp_path / "work", tmp_path / "draft"
    work.mkdir()
    (work / "notes.txt").write_text("mine")
    command += ["--steps", "2", "--work-dir", str(work), "--out", str(out)]
    assert main(command) == 0
    answers = {path: path.stat().st_mtime_ns for path in work.iterdir()}
    assert work / "notes.txt" in answers and len(answers) > 3

    assert main(command) == 1 and "pass --overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite", "--seed", "1"]) == 1
    assert "--seed was 0, not 1" in capsys.readouterr().err
    with Workspace(work).held():
        assert main([*command, "--overwrite"]) == 1 and "Another run" in capsys.readouterr().err
    assert main([*command, "--overwrite", "--kind", "dflash"]) == 0
    assert {path: path.stat().st_mtime_ns for path in work.iterdir()} == answers
    assert not read_safetensors(str(out)).spec.dflash2


def test_an_untrained_draft_is_called_not_worth_serving(command, tmp_path, capsys):
    flags = ["--steps", "1", "--kind", "dflash", "--output-len", "100"]
    assert main([*command, *flags, "--out", str(tmp_path / "draft")]) == 0
    printed = capsys.readouterr().out
    assert "not worth serving" in printed and "To serve it" not in printed
    assert '"lookup": true' in printed and '"model"' not in printed
    assert "not worth serving" in (tmp_path / "draft" / "README.md").read_text()
