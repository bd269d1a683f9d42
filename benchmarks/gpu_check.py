"""Checks and measures the plugin on this GPU, and writes one report: `make gpu-check`.

It downloads nothing. A part may take up to eight minutes. Those that succeed are kept in the
folder, so a second run does only what failed or was cut short.
"""

import argparse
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

PART_SECONDS = 470
LEAST_GIBIBYTES = {"qwen3-8b": 30, "qwen3.6-35b-a3b": 100}  # Weights in bfloat16, and a cache.
_STAMP = "gpu-check.json"  # Shows that the folder is ours, and for which machine.

Outcome = dict[str, Any]


class Part(NamedTuple):
    name: str
    heading: str
    arguments: list[str]  # For `python -m`.


def list_parts(gibibytes: float) -> list[Part]:
    tests = ["tests/kernels/test_references.py", "tests/kernels/test_tree_attention.py"]
    parts = [
        Part("tests", "Kernel tests", ["pytest", "-q", "--tb=short", "-n", "logical", *tests]),
        Part("kernels", "Kernel times", ["benchmarks.kernels"]),
        Part("attention", "Tree attention", ["benchmarks.attention"]),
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


def open_folder(folder: Path, machine: dict[str, str]) -> None:
    stamp = folder / _STAMP
    if stamp.exists() and json.loads(stamp.read_text()) != machine:
        sys.exit(f"{folder} holds the results of another GPU or version. Choose another --folder.")
    if not stamp.exists() and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        sys.exit(f"{folder} holds something else. Choose another --folder.")
    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text(json.dumps(machine))


def run(part: Part, folder: Path) -> Outcome:
    kept, log = folder / f"{part.name}.json", folder / f"{part.name}.log"
    if kept.exists():
        return json.loads(kept.read_text())
    print(f"Running {part.name}; its log is {log}", flush=True)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "KERNEL_EXAMPLES": "12"}
    with log.open("w") as errors:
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
    kept.write_text(json.dumps({"output": output}))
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
    open_folder(folder, machine)
    outcomes = []
    for part in parts:
        outcomes.append((part, run(part, folder)))
        (folder / "report.md").write_text(write_report(machine, outcomes))
    print(f"The report is {folder / 'report.md'}")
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
            sys.exit(
                f"No part starts with {prefix!r}. They are {', '.join(p.name for p in parts)}."
            )
    chosen = [part for part in parts if part.name.startswith(tuple(arguments.only or [""]))]
    sys.exit(not check(chosen, arguments.folder, describe_machine()))


if __name__ == "__main__":
    main()
