"""The parts' outcomes, as one page of Markdown."""

import json
import shlex
import statistics
from typing import Any

from dflash_plugin.cli.gpu_check.parts import BASELINE, STEPS, Part

Outcome = dict[str, str]  # Its "output", and with a "failure" if it did not succeed.
Steps = dict[str, Any]  # One system's "kv_tokens", and its rounds' milliseconds for each load.

_LEGEND = (
    "Milliseconds per step: the median and half the range. In brackets, the tokens per step at "
    "which a system equals plain decoding."
)


def _cell(steps: Steps, load: str, baseline: list[float] | None) -> str:
    if (rounds := steps.get(load)) is None:
        return "does not fit" if load in steps else "not measured"
    median = statistics.median(rounds)
    text = f"{median:.2f} ± {(max(rounds) - min(rounds)) / 2:.2f}"
    return text if baseline is None else f"{text} ({median / statistics.median(baseline):.2f})"


def write_steps(results: dict[str, Steps]) -> str:
    loads = {key: None for steps in results.values() for key in steps if key != "kv_tokens"}
    rows = [["Requests x context", *results], ["---", *["--:"] * len(results)]]
    for load in loads:
        baseline = results.get(BASELINE, {}).get(load)
        cells = [
            _cell(steps, load, None if system == BASELINE else baseline)
            for system, steps in results.items()
        ]
        rows.append([load, *cells])
    rows.append(["KV cache, tokens", *(f"{steps['kv_tokens']:,}" for steps in results.values())])
    return "\n".join([_LEGEND, "", *(f"| {' | '.join(row)} |" for row in rows)])


def _as_code(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.strip().splitlines())


def write_section(outcomes: list[tuple[Part, Outcome]]) -> str:
    """A part that failed still shows what it had measured."""
    blocks: list[str] = []
    steps: dict[str, Steps] = {}
    for part, outcome in outcomes:
        if part.arguments[0] == STEPS:
            for line in outcome["output"].splitlines():  # Each has all that came before it.
                steps |= json.loads(line)
        elif part.arguments[0] == "pytest":
            blocks.append(_as_code(outcome["output"]))
        else:
            blocks.append(outcome["output"].strip())
        if "failure" in outcome:
            command = shlex.join(["python", "-m", *part.arguments])
            blocks += [f"**Failed:** `{command}`", _as_code(outcome["failure"])]
    table = write_steps(steps) if steps else ""
    return "\n\n".join(filter(None, [f"## {outcomes[0][0].heading}", table, *blocks]))


def write_report(machine: dict[str, str], outcomes: list[tuple[Part, Outcome]]) -> str:
    blocks = ["# dflash-plugin on a GPU", ", ".join(" ".join(item) for item in machine.items())]
    for heading in dict.fromkeys(part.heading for part, _ in outcomes):
        blocks.append(write_section([each for each in outcomes if each[0].heading == heading]))
    return "\n\n".join(blocks) + "\n"
