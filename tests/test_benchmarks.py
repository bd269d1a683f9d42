"""The benchmarks run, at tiny sizes. Their times are not judged."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import engine, gpu_check, text
from benchmarks.gpu_check import Part
from dflash_kernels.checks import ALL_OPS

MACHINE = {"GPU": "none"}


@pytest.fixture(autouse=True)
def at_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])


def rows_of(report):
    rows = [line.strip("| ").split(" | ") for line in report.splitlines() if line.startswith("| ")]
    return {row[0]: row[1:] for row in rows}


def test_the_report_joins_each_part_and_names_the_one_that_failed(tmp_path):
    steps = ["benchmarks.engine", "tiny", "--json", "--systems"]
    parts = [
        Part("kernels", "Kernel times", ["benchmarks.kernels"]),
        Part("broken", "Kernel times", ["benchmarks.engine", "no such size"]),
        *(Part(system, "Steps", [*steps, system]) for system in engine.SYSTEMS),
    ]
    assert not gpu_check.check(parts, tmp_path, MACHINE)
    report = (tmp_path / "report.md").read_text()
    rows = rows_of(report)
    assert report.count("**Failed:**") == 1 and "invalid choice: 'no such size'" in report
    assert all(op.name in rows for op in ALL_OPS)
    assert rows["Requests x context"] == list(engine.SYSTEMS)
    for load in ("1 x 32", "4 x 32", "1 x 256"):
        assert ["(" in cell for cell in rows[load]] == [False, True, True, True]
    assert rows["4 x 256"][1:] == ["does not fit"] * 3
    plain_decoding, *drafted = (int(x.replace(",", "")) for x in rows["KV cache, tokens"])
    assert plain_decoding > max(drafted)
    assert "dflash-plugin active" not in (tmp_path / "built-in.log").read_text()
    assert "has proved trees" in (tmp_path / "full.log").read_text()

    # A second run repeats only the part that failed.
    mended = [
        part._replace(arguments=["platform"]) if part.name == "broken" else part for part in parts
    ]
    assert gpu_check.check(mended, tmp_path, MACHINE)
    assert rows_of((tmp_path / "report.md").read_text()) == rows


def test_a_folder_that_is_not_this_checks_is_left_alone(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(SystemExit, match="holds something else"):
        gpu_check.check([], tmp_path, MACHINE)
    assert (tmp_path / "report.md").read_text() == "mine"
    gpu_check.check([], tmp_path / "new", MACHINE)
    with pytest.raises(SystemExit, match="another GPU or version"):
        gpu_check.check([], tmp_path / "new", {"GPU": "another"})


def test_a_part_that_runs_too_long_is_ended_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "PART_SECONDS", 0.5)
    sleeps = Part("sleep", "Sleep", ["timeit", "-n1", "import time; time.sleep(600)"])
    assert not gpu_check.check([sleeps], tmp_path, MACHINE)
    assert "did not end within 0.5 seconds" in (tmp_path / "report.md").read_text()


def test_break_even_is_the_step_time_over_plain_decodings():
    results = {
        engine.BASELINE: {"kv_tokens": 9000, "1 x 1": [2.0, 2.0, 2.2]},
        "full": {"kv_tokens": 8000, "1 x 1": [3.0, 2.9, 3.1]},
    }
    assert rows_of(engine.report(results))["1 x 1"] == ["2.00 ± 0.10", "3.00 ± 0.10 (1.50)"]


def test_the_text_comparison_passes_right_engines():
    command = [sys.executable, "-m", "benchmarks.text", "--families", "moe", "--jobs", "1"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("| Right.") == 3 and "has proved trees" in run.stdout


@pytest.mark.parametrize(
    "fault",
    [{"error": 0.03}, {"is_greedy": False}, {"agreement": 0.5}, {"tokens_per_step": 1.0}],
    ids=str,
)
def test_the_text_comparison_fails_wrong_ones(fault):
    right = {"error": 0.01, "is_greedy": True, "warnings": []}
    assert not text.faults_of(right, right) and len(text.faults_of(right | fault, right)) == 1
