"""`dflash-plugin gpu-check`, at tiny sizes. Its times are not judged."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from dflash_kernels.checks import ALL_OPS
from dflash_plugin.cli import gpu_check, main
from dflash_plugin.cli.gpu_check import folder, kernels, report, steps
from dflash_plugin.cli.gpu_check.folder import run_parts
from dflash_plugin.cli.gpu_check.parts import BASELINE, STEPS, SYSTEMS, Part, list_parts, step_part
from dflash_plugin.outputs.errors import OutputError
from tests.support.warm import run_warm

MACHINE = {"GPU": "none"}
PLATFORM = [Part("platform", "Platform", ["platform"])]


def running(name, code):
    return Part(name, "Code", ["timeit", "-n1", "-r1", code])


def rows_of(text):
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return {row[0]: row[1:] for row in rows}


def test_an_80_gb_card_gets_the_kernels_and_a_dense_and_a_hybrid_target_first():
    names = [part.name for part in list_parts(79)]
    assert names[:7] == [
        "first-kernels",
        *(
            f"first-{target}-{system}"
            for target in ("qwen3-8b", "qwen3.8-27b")
            for system in ("plain-decoding", "built-in", "full")
        ),
    ]
    assert not any(name.startswith("first") for name in names[7:]) and len({*names}) == len(names)


def test_the_command_names_a_missing_gpu_and_an_unknown_part(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["gpu-check"]) == 1 and "needs an NVIDIA GPU" in capsys.readouterr().err
    monkeypatch.setattr(gpu_check, "_describe_gpu", lambda: (MACHINE, 40))
    assert main(["gpu-check", "--only", "frist", "--folder", str(tmp_path / "new")]) == 2
    assert "no part starts with 'frist'. They are first-kernels" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_second_run_repeats_only_what_failed(tmp_path):
    failing = running("code", "print('| so | far |'); raise SystemExit('the cause')")
    assert not run_parts([failing, *PLATFORM], tmp_path, MACHINE)
    text = (tmp_path / "report.md").read_text()
    assert (
        text.count("**Failed:**") == 1
        and "\n    SystemExit: the cause" in text
        and "so" in rows_of(text)
    )
    assert run_parts([running("code", "pass"), *PLATFORM], tmp_path, MACHINE)
    assert "Failed" not in (tmp_path / "report.md").read_text()
    logs = {path.name for path in tmp_path.glob("*.log")}
    assert logs == {"code.log", "code.2.log", "platform.log"}


def test_a_part_that_runs_too_long_is_ended_and_keeps_its_output(tmp_path, monkeypatch):
    def wait(child, timeout=None):
        """The time is up once it has printed."""
        if timeout is None:
            return original(child)
        (tmp_path / "pipe").read_text()
        raise subprocess.TimeoutExpired(child.args, timeout)

    original = subprocess.Popen.wait
    monkeypatch.setattr(subprocess.Popen, "wait", wait)
    os.mkfifo(tmp_path / "pipe")
    code = f"print('measured'); open('{tmp_path}/pipe', 'w').close(); import signal; signal.pause()"
    assert not run_parts([running("sleep", code)], tmp_path / "out", MACHINE)
    text = (tmp_path / "out" / "report.md").read_text()
    assert "\nmeasured\n" in text and f"did not end within {folder.PART_SECONDS} seconds" in text


def test_sigterm_leaves_the_report_and_no_process(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    code = (
        "import os, signal, subprocess; child = subprocess.Popen(['sleep', '600']); "
        f"print('measured'); print(os.getpid(), child.pid, file=open('{pipe}', 'w')); "
        "signal.pause()"
    )
    parts = [*PLATFORM, running("stuck", code), running("never", "pass")]
    script = (
        "import sys; from dflash_plugin.cli import gpu_check, main; "
        "from dflash_plugin.cli.gpu_check.parts import Part; "
        f"gpu_check._describe_gpu = lambda: ({MACHINE}, 200); "
        f"gpu_check.list_parts = lambda _: {parts}; sys.exit(main(sys.argv[1:]))"
    )
    with subprocess.Popen([sys.executable, "-c", script, "gpu-check"], cwd=tmp_path) as command:
        processes = [psutil.Process(int(pid)) for pid in pipe.read_text().split()]
        command.send_signal(signal.SIGTERM)
    assert command.returncode == 130
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    text = (tmp_path / "gpu-check" / "report.md").read_text()
    assert "## Platform" in text and "\nmeasured\n" in text and "It was stopped." in text
    assert not (tmp_path / "gpu-check" / "never.log").exists()


def test_a_folder_that_is_not_this_checks_is_left_alone(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(OutputError, match="holds something else"):
        run_parts([], tmp_path, MACHINE)
    assert (tmp_path / "report.md").read_text() == "mine"
    run_parts([], tmp_path / "new", MACHINE)
    with pytest.raises(OutputError, match="another GPU or version"):
        run_parts([], tmp_path / "new", {"GPU": "another"})


@pytest.mark.parametrize("name", ["report.md", "later.json"])
def test_an_edit_or_an_added_file_is_refused_before_any_part_runs(name, tmp_path):
    assert run_parts(PLATFORM, tmp_path, MACHINE)
    (tmp_path / name).write_text("mine")
    more = [PLATFORM[0]._replace(name=part) for part in ("sooner", "later")]
    with pytest.raises(OutputError, match=name):
        run_parts(more, tmp_path, MACHINE)
    assert (tmp_path / name).read_text() == "mine" and not (tmp_path / "sooner.log").exists()


def test_no_log_is_replaced(tmp_path):
    run_parts([], tmp_path, MACHINE)
    (tmp_path / "platform.log").write_text("mine")
    assert run_parts(PLATFORM, tmp_path, MACHINE) and run_parts(PLATFORM, tmp_path, MACHINE)
    assert (tmp_path / "platform.log").read_text() == "mine"


@pytest.mark.parametrize("flags", [[], ["--time"]])
def test_the_kernels_after_a_wrong_one_are_still_checked(flags, monkeypatch, capsys):
    first, second = ALL_OPS[:2]
    monkeypatch.setattr("dflash_kernels.checks.ALL_OPS", (first, second))
    monkeypatch.setattr(first, "triton", lambda **_: None)
    assert kernels.main(flags) == 1
    rows = rows_of(capsys.readouterr().out)
    assert "wrong" in rows[first.name][0] and "wrong" not in rows[second.name][0]


def test_break_even_is_the_step_time_over_plain_decodings_and_a_cut_run_keeps_its_loads():
    results = {
        BASELINE: {"kv_tokens": 9000, "1 x 1": [2.0, 2.0, 2.2], "4 x 1": None},
        "full": {"kv_tokens": 8000, "1 x 1": [3.0, 2.9, 3.1]},
    }
    outcomes = [
        (step_part("tiny", system, True), {"output": json.dumps({system: own}), "failure": "Cut."})
        for system, own in results.items()
    ]
    rows = rows_of(report.write_section(outcomes))
    assert rows["1 x 1"] == ["2.00 ± 0.10", "3.00 ± 0.10 (1.50)"]
    assert rows["4 x 1"] == ["does not fit", "not measured"]


def test_steps_are_timed_on_a_hybrid_and_a_fall_back_to_chains_is_a_failure():
    status, output = run_warm(STEPS, "tiny-hybrid", "full", "--quick")
    assert status == 0 and "keeps one recurrent state" in output, output[-3000:]
    *_, last = (line for line in output.splitlines() if line.startswith('{"full"'))
    assert len(json.loads(last)["full"]["4 x 32"]) == steps.ROUNDS

    too_short = json.dumps({"max_model_len": 16})  # For the check of trees.
    status, output = run_warm(STEPS, "tiny", "full", "--llm", too_short)
    assert status == 1 and "fell back to chains" in output, output[-3000:]


@pytest.mark.slow
def test_the_report_joins_every_system_and_every_kernel(tmp_path):
    parts = [list_parts(0)[0], *(step_part("tiny", system, False) for system in SYSTEMS)]
    assert run_parts(parts, tmp_path, MACHINE)
    rows = rows_of((tmp_path / "report.md").read_text())
    assert all(rows[op.name] == ["right"] for op in ALL_OPS)
    assert rows["Requests x context"] == list(SYSTEMS)
    for load in ("1 x 32", "4 x 32", "1 x 256"):
        assert ["(" in cell for cell in rows[load]] == [False] + [True] * (len(SYSTEMS) - 1)
    assert set(rows["4 x 256"][1:]) == {"does not fit"}
    plain_decoding, *drafted = (int(x.replace(",", "")) for x in rows["KV cache, tokens"])
    assert plain_decoding > max(drafted)
    assert "dflash-plugin active" not in (tmp_path / "tiny-built-in.log").read_text()
    assert "has checked trees" in (tmp_path / "tiny-full.log").read_text()
