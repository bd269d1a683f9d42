"""`bench`'s results, as JSON, a Markdown table and a plot."""

import io
import json
import os
import platform
import re
import shlex
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.outputs.ownership import OwnFiles

VERSION = 1
_FIGURES = ("tokens_per_second", "first_token_ms", "per_token_ms", "tokens_per_step")


class Row(NamedTuple):
    """The means over the repeats of one system at one load."""

    system: str
    concurrency: int
    temperature: float
    spread: float | None  # Half the range of tokens/s.
    tokens_per_second: float
    first_token_ms: float
    per_token_ms: float
    tokens_per_step: float
    estimated_speed_up: float | None = None  # By the plugin's budget.


def _hardware() -> dict[str, Any]:
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gpus = []
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        gpus = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "gpus": gpus,
    }


def _as_text(name: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(name.split()))


class Report:
    def __init__(self, folder: Path, target: str, baseline: str = "plain") -> None:
        if (folder / "bench.json").exists():
            raise CommandError(f"{folder} holds results already. Choose another --result-dir.")
        self._files = OwnFiles(folder, "choose another --result-dir")
        for name in ("bench.json", "bench.md", "bench.png"):
            self._files.check(name)
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise CommandError(f"You cannot write in {folder}. Choose another --result-dir.")
        self.folder = folder
        self.runs: list[dict[str, Any]] = []
        self._baseline = baseline
        self.notes: list[str] = []  # What a reader of the table must know.
        self.skipped_records: dict[str, str] = {}
        self._content = {
            "version": VERSION,
            "command": shlex.join(["dflash-plugin", *sys.argv[1:]]),
            "target": target,
            "hardware": _hardware(),
            "versions": {
                name: metadata.version(name) for name in ("dflash-plugin", "vllm", "torch")
            },
            "runs": self.runs,
            "notes": self.notes,
        }

    def add(
        self,
        system: str,
        speculative: Any,
        command: str,
        concurrency: int,
        temperature: float,
        figures: dict[str, Any],
    ) -> None:
        """Saves at once, so that a killed run keeps what it finished."""
        run = {"system": system, "speculative_config": speculative, "server_command": command}
        self.runs.append(run | {"concurrency": concurrency, "temperature": temperature} | figures)
        self._save()

    def _save(self) -> None:
        content = self._content | {"skipped_records": self.skipped_records}
        self._files.write("bench.json", f"{json.dumps(content, indent=2)}\n".encode())
        count = len(self.skipped_records)
        skipped = [f"Skipped {count} of the records: see bench.json."] if count else []
        parts = [self.table(), *map(_as_text, [*self.notes, *skipped])]
        self._files.write("bench.md", "\n\n".join(parts).encode() + b"\n")

    def rows(self) -> list[Row]:
        groups = defaultdict(list)
        for run in self.runs:
            groups[run["system"], run["concurrency"], run["temperature"]].append(run)
        rows = []
        for key, runs in sorted(groups.items(), key=lambda item: item[0][1:]):
            speeds = [run["tokens_per_second"] for run in runs]
            spread = (max(speeds) - min(speeds)) / 2 if len(runs) > 1 else None
            means = {name: statistics.mean(run[name] for run in runs) for name in _FIGURES}
            estimates = [run.get("estimated_speed_up") or 0 for run in runs]
            estimate = statistics.mean(estimates) if all(estimates) else None
            rows.append(Row(*key, spread, **means, estimated_speed_up=estimate))
        return rows

    def table(self) -> str:
        rows = self.rows()
        plain = {row[1:3]: row.tokens_per_second for row in rows if row.system == self._baseline}
        lines = [
            "| Concurrency | Temperature | System | Tokens/s | Speed-up "
            "| First token, ms | Per token, ms | Tokens per step | Budget's estimate |",
            "|--:|--:|---|--:|--:|--:|--:|--:|--:|",
        ]
        for row in rows:
            spread = "" if row.spread is None else f" ± {row.spread:.1f}"
            speed_up = (
                f"{row.tokens_per_second / plain[row[1:3]]:.2f}x" if row[1:3] in plain else ""
            )
            estimate = f"{row.estimated_speed_up:.2f}x" if row.estimated_speed_up else ""
            lines.append(
                f"| {row.concurrency} | {row.temperature:g} | {_as_text(row.system)} "
                f"| {row.tokens_per_second:.1f}{spread} | {speed_up} | {row.first_token_ms:.0f} "
                f"| {row.per_token_ms:.1f} | {row.tokens_per_step:.2f} | {estimate} |"
            )
        return "\n".join(lines)

    def best(self) -> tuple[str, Any]:
        """The system with the highest geometric mean over the loads, and its config."""
        speeds = defaultdict(list)
        for row in self.rows():
            speeds[row.system].append(row.tokens_per_second)
        name = max(speeds, key=lambda system: statistics.geometric_mean(speeds[system]))
        return name, next(run["speculative_config"] for run in self.runs if run["system"] == name)

    def finish(self) -> None:
        from matplotlib.figure import Figure

        self._save()
        by_load = defaultdict(list)
        for row in self.rows():
            by_load[row.concurrency, row.temperature].append(row)
        heights = [len(rows) + 2 for rows in by_load.values()]
        figure = Figure(figsize=(7, 0.3 * sum(heights) + 0.4), layout="constrained")
        panels = figure.subplots(len(by_load), squeeze=False, height_ratios=heights)[:, 0]
        for axes, ((concurrency, temperature), rows) in zip(panels, by_load.items(), strict=True):
            colours = [
                "#8c8c8c"
                if re.match("plain$|speculation off$|ngram|suffix|built-in", r.system)
                else "#2468b4"
                for r in rows
            ]
            speeds = [row.tokens_per_second for row in rows]
            spreads = [row.spread or 0 for row in rows]
            axes.bar_label(
                axes.barh(range(len(rows)), speeds, xerr=spreads, color=colours),
                fmt="%.0f",
                padding=3,
            )
            axes.set_yticks(range(len(rows)), [row.system for row in rows], parse_math=False)
            axes.set_title(
                f"Tokens/s at concurrency {concurrency}, temperature {temperature:g}",
                loc="left",
                size=10,
            )
            axes.invert_yaxis()
            axes.spines[["top", "right"]].set_visible(False)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=110)
        self._files.write("bench.png", image.getvalue())
