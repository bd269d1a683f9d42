"""Runs the parts, and keeps their logs, their outcomes and the report in one folder."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dflash_plugin.cli.gpu_check.parts import Part
from dflash_plugin.cli.gpu_check.report import Outcome, write_report, write_section
from dflash_plugin.cli.processes import kill_session, start_session
from dflash_plugin.outputs.errors import OutputError
from dflash_plugin.outputs.ownership import OwnFiles, not_ours, read_object

PART_SECONDS = 470
_STAMP = "gpu-check.json"  # Shows that the folder is ours, and for which machine.
_REPORT = "report.md"
_FIX = "choose another --folder"
_STOPPED = "It was stopped."


def _open_folder(folder: Path, machine: dict[str, str], parts: list[Part]) -> OwnFiles:
    """Refuses before any part runs."""
    stamp = read_object(folder / _STAMP)
    if "GPU" not in stamp and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise OutputError(f"{folder} holds something else: {_FIX}.")
    if stamp and stamp != machine:
        raise OutputError(f"{folder} holds the results of another GPU or version: {_FIX}.")
    folder.mkdir(parents=True, exist_ok=True)
    files = OwnFiles(folder, _FIX)
    files.load()
    files.check(_REPORT)
    for part in parts:
        _kept_outcome(part, folder)
    if not stamp:
        files.write(_STAMP, json.dumps(machine).encode())
    return files


def _kept_outcome(part: Part, folder: Path) -> Outcome | None:
    path = folder / f"{part.name}.json"
    if not os.path.lexists(path):
        return None
    outcome = read_object(path)
    if set(outcome) != {"output"}:
        raise not_ours(path, _FIX)
    return outcome


def _new_log(part: Part, folder: Path) -> Path:
    """The log of an earlier try is kept."""
    later = (f"{part.name}.{attempt}.log" for attempt in itertools.count(2))
    names = itertools.chain([f"{part.name}.log"], later)
    return next(folder / name for name in names if not os.path.lexists(folder / name))


def _run(part: Part, log: Path) -> Outcome:
    """A part prints each result as it has it, so the output is kept however it ends."""
    own = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("x") as errors, tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, "-m", *part.arguments]
        child, failure = start_session(command, os.environ | own, output, errors), None
        try:
            if child.wait(PART_SECONDS):
                lines = log.read_text(errors="replace").splitlines()[-20:]
                failure = "\n".join([*lines, f"It ended with status {child.returncode}."])
        except subprocess.TimeoutExpired:
            failure = f"It did not end within {PART_SECONDS} seconds."
        except KeyboardInterrupt:
            failure = _STOPPED
        finally:
            kill_session(child)
        output.seek(0)
        return {"output": output.read()} | ({"failure": failure} if failure else {})


def run_parts(parts: list[Part], folder: Path, machine: dict[str, str]) -> bool:
    """Whether every part succeeded. Each section is printed as it ends."""
    files, started = _open_folder(folder, machine, parts), time.monotonic()
    print(f"The report is {folder / _REPORT}, and each part's log is beside it.", flush=True)
    outcomes: list[tuple[Part, Outcome]] = []
    for _, section in itertools.groupby(parts, lambda part: part.heading):
        first = len(outcomes)
        for part in section:
            if (outcome := _kept_outcome(part, folder)) is None:
                print(f"{time.monotonic() - started:4.0f} s: running {part.name}", flush=True)
                outcome = _run(part, _new_log(part, folder))
                if "failure" not in outcome:
                    files.write(f"{part.name}.json", json.dumps(outcome).encode())
            outcomes.append((part, outcome))
            files.write(_REPORT, write_report(machine, outcomes).encode())
            files.save()
            if outcome.get("failure") == _STOPPED:
                raise KeyboardInterrupt
        print(f"\n{write_section(outcomes[first:])}\n", flush=True)
    return not any("failure" in outcome for _, outcome in outcomes)
