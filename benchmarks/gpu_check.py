"""Checks and measures the plugin on this GPU, and writes one report: `make gpu-check`.

It downloads nothing. A part may take up to eight minutes. Those that succeed are kept in the
folder, so a second run does only what failed or was cut short.
"""

import argparse
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import engine
from benchmarks.text import FAMILIES
from dflash_plugin.outputs.errors import OutputError
from dflash_plugin.outputs.ownership import OwnFiles, not_ours, read_object

PART_SECONDS = 470
LEAST_GIBIBYTES = {"qwen3-8b": 30, "qwen3.6-35b-a3b": 100}  # Weights in bfloat16, and a cache.
_STAMP = "gpu-check.json"  # Shows that the folder is ours, and for which machine.
_REPORT = "report.md"
_FIX = "choose another --folder"

Outcome = dict[str, Any]


class Part(NamedTuple):
    name: str
    heading: str
    arguments: list[str]  # For `python -m`.


def list_parts(gibibytes: float) -> list[Part]:
    names = ("references", "tree_attention", "recurrent")
    tests = [f"tests/kernels/test_{name}.py" for name in names]
    parts = [
        Part("tests", "Kernel tests", ["pytest", "-q", "--tb=short", "-n", "logical", *tests]),
        Part("kernels", "Kernel times", ["benchmarks.kernels"]),
        Part("attention", "Tree attention", ["benchmarks.attention"]),
        Part("recurrent", "Recurrent layers", ["benchmarks.recurrent"]),
    ]
    for family in FAMILIES:
        arguments = ["benchmarks.text", "--families", family]
        parts.append(Part(f"text-{family}", "Text and drafts", arguments))
    for deployment in (name for name, least in LEAST_GIBIBYTES.items() if gibibytes >= least):
        for system in engine.SYSTEMS:
            name = f"{deployment}-{system.replace(' ', '-')}"
            arguments = ["benchmarks.engine", deployment, "--json", "--systems", system]
            parts.append(Part(name, f"Steps at the shapes of {deployment}", arguments))
    return parts


def describe_machine() -> dict[str, str]:
    versions = {
        name: metadata.version(name) for name in ("dflash-plugin", "vllm", "torch", "triton")
    }
    return {"GPU": torch.cuda.get_device_name(), "CUDA": str(torch.version.cuda), **versions}


def open_folder(folder: Path, machine: dict[str, str], parts: list[Part]) -> OwnFiles:
    """Refuses before any part runs."""
    stamp = read_object(folder / _STAMP)
    if "GPU" not in stamp and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        sys.exit(f"{folder} holds something else. Choose another --folder.")
    if stamp and stamp != machine:
        sys.exit(f"{folder} holds the results of another GPU or version. Choose another --folder.")
    folder.mkdir(parents=True, exist_ok=True)
    files = OwnFiles(folder, _FIX)
    files.load()
    files.check(_REPORT)
    for part in parts:
        kept_outcome(part, folder)
    if not stamp:
        files.write(_STAMP, json.dumps(machine).encode())
    return files


def kept_outcome(part: Part, folder: Path) -> Outcome | None:
    path = folder / f"{part.name}.json"
    if not os.path.lexists(path):
        return None
    outcome = read_object(path)
    if set(outcome) != {"output"}:
        raise not_ours(path, _FIX)
    return outcome


def new_log(part: Part, folder: Path) -> Path:
    """The log of an earlier try is kept."""
    later = (f"{part.name}.{attempt}.log" for attempt in itertools.count(2))
    names = itertools.chain([f"{part.name}.log"], later)
    return next(folder / name for name in names if not os.path.lexists(folder / name))


def run(part: Part, folder: Path) -> Outcome:
    log = new_log(part, folder)
    print(f"Running {part.name}; its log is {log}", flush=True)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "KERNEL_EXAMPLES": "12"}
    with log.open("x") as errors:
        child = subprocess.Popen(
            [sys.executable, "-m", *part.arguments],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
        try:
            output, _ = child.communicate(timeout=PART_SECONDS)
        except subprocess.TimeoutExpired:
            output = f"It did not end within {PART_SECONDS} seconds."
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # Its engines too.
    if child.wait():
        tail = log.read_text(errors="replace").splitlines()[-20:]
        return {"failure": "\n".join([output, *tail])}
    return {"output": output}


def as_code(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.strip().splitlines())


def write_section(outcomes: list[tuple[Part, Outcome]]) -> list[str]:
    blocks, steps = [], {}
    for part, outcome in outcomes:
        if "failure" in outcome:
            command = shlex.join(["python", "-m", *part.arguments])
            blocks += [f"**Failed:** `{command}`", as_code(outcome["failure"])]
        elif "--json" in part.arguments:
            steps |= json.loads(outcome["output"])
        elif part.arguments[0] == "pytest":
            blocks.append(as_code(outcome["output"]))
        else:
            blocks.append(outcome["output"].strip())
    return [engine.report(steps), *blocks] if steps else blocks


def write_report(machine: dict[str, str], outcomes: list[tuple[Part, Outcome]]) -> str:
    blocks = ["# dflash-plugin on a GPU", ", ".join(" ".join(item) for item in machine.items())]
    for heading in dict.fromkeys(part.heading for part, _ in outcomes):
        own = [(part, outcome) for part, outcome in outcomes if part.heading == heading]
        blocks += [f"## {heading}", *write_section(own)]
    return "\n\n".join(blocks) + "\n"


def check(parts: list[Part], folder: Path, machine: dict[str, str]) -> bool:
    """Whether every part succeeded."""
    files = open_folder(folder, machine, parts)
    outcomes = []
    for part in parts:
        outcome = kept_outcome(part, folder)
        if outcome is None:
            outcome = run(part, folder)
            if "failure" not in outcome:
                files.write(f"{part.name}.json", json.dumps(outcome).encode())
        outcomes.append((part, outcome))
        files.write(_REPORT, write_report(machine, outcomes).encode())
        files.save()
    print(f"The report is {folder / _REPORT}")
    return not any("failure" in outcome for _, outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("gpu-check"))
    parser.add_argument("--only", nargs="+", metavar="PREFIX", help="parts, by their names' starts")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(
            "gpu-check needs an NVIDIA GPU, and torch finds none. Without one, run `make test`."
        )
    gibibytes = torch.cuda.get_device_properties(0).total_memory / 2**30
    for deployment, least in LEAST_GIBIBYTES.items():
        if gibibytes < least:
            print(
                f"Leaving out {deployment}, which needs {least} GiB; this GPU has {gibibytes:.0f}."
            )
    parts = list_parts(gibibytes)
    for prefix in arguments.only or ():
        if not any(part.name.startswith(prefix) for part in parts):
            names = ", ".join(part.name for part in parts)
            parser.error(f"No part starts with {prefix!r}. They are {names}.")
    chosen = [part for part in parts if part.name.startswith(tuple(arguments.only or [""]))]
    try:
        sys.exit(not check(chosen, arguments.folder, describe_machine()))
    except OutputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
