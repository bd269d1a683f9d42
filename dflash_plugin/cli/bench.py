"""Time plain decoding, ngram, vLLM's own speculator and the plugin, through real servers."""

import argparse
import itertools
import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from dflash_plugin.cli import running_server
from dflash_plugin.cli.arguments import add_deployment, not_negative, positive, share
from dflash_plugin.cli.dry_run import print_requests
from dflash_plugin.cli.errors import CommandError, UsageError
from dflash_plugin.cli.prompts import (
    DEFAULT_PROMPTS,
    Record,
    SkippedRecords,
    read_sets,
    stream_records,
)
from dflash_plugin.cli.replay import OUTPUT_LEN, BenchLoad, flags_for_tools
from dflash_plugin.cli.report import Report
from dflash_plugin.cli.server import Server
from dflash_plugin.cli.systems import (
    Configs,
    check_names,
    is_plugin,
    list_systems,
    remembers,
    variant,
)

if TYPE_CHECKING:
    from dflash_plugin.cli.load import System  # It imports vLLM, which takes seconds.

_WARM_UP_PROMPTS = 6
_FOR_OWN_SERVERS = (
    *("draft", "num_speculative_tokens", "speculative_config", "serve_args"),
    *("add", "skip", "dry_run"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deployment(parser, needs_target=False)
    parser.add_argument(
        "--base-url",
        metavar="URL",
        help="measure this running server, with and without speculation, and start none",
    )
    parser.add_argument(
        "--turn-by-turn",
        action="store_true",
        help="send each conversation a turn at a time, with prefix caching on, as an agent does",
    )
    parser.add_argument("--max-concurrency", type=positive, nargs="+", default=[1], metavar="N")
    parser.add_argument(
        "--temperature",
        type=not_negative,
        nargs="+",
        default=[None],
        metavar="T",
        help="default: a request's own, or else 0",
    )
    parser.add_argument(
        "--top-p", type=share, metavar="P", help="default: a request's own, or else the server's"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the requests that vLLM takes, one JSON object to a line; loads no weights",
    )
    parser.add_argument("--repeats", type=positive, default=3, metavar="N", help="default: 3")
    parser.add_argument(
        "--add",
        type=variant,
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="one more system, with these keys changed: ngram's or suffix's if NAME starts with "
        "that, vLLM's own speculator's if with 'built-in', else the plugin's",
    )
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="NAME", help="systems to leave out"
    )
    parser.add_argument(
        "--interleave",
        action="store_true",
        help="keep all servers up and let them take turns, so that a machine whose speed drifts "
        "treats them alike; they must fit in memory together",
    )
    parser.add_argument(
        "--result-dir", type=Path, metavar="DIR", help="default: a new bench-<time> folder"
    )


def _list_runs(arguments: argparse.Namespace) -> Iterator[tuple[BenchLoad, int]]:
    """Each comes with its number among the repeats."""
    for concurrency, temperature in itertools.product(
        arguments.max_concurrency, arguments.temperature
    ):
        settings = (temperature, arguments.top_p, arguments.output_len, arguments.turn_by_turn)
        yield from ((BenchLoad(concurrency, *settings), n) for n in range(arguments.repeats))


def _warm_up(system: "System", load: BenchLoad) -> None:
    from dflash_plugin.cli.load import warm_up

    prompts = list(stream_records(DEFAULT_PROMPTS))[-_WARM_UP_PROMPTS:]
    length = (load.length or OUTPUT_LEN) // (1 + load.concurrency // 8) + 1
    burst = itertools.islice(itertools.cycle(prompts), max(load.concurrency, len(prompts)))
    warm_up(system, list(burst), load._replace(length=length))


class _Bench:
    def __init__(
        self, arguments: argparse.Namespace, sets: dict[str, list[Record]], skipped: SkippedRecords
    ) -> None:
        self._arguments, self._sets, self._skipped = arguments, sets, skipped
        self._failed: list[str] = []  # The systems that did not start.

    def _open_report(self, target: str, baseline: str) -> None:
        folder = self._arguments.result_dir or Path(time.strftime("bench-%Y%m%d-%H%M%S"))
        self._report = Report(folder, target, baseline)
        self._report.skipped_records = self._skipped.reasons

    def _close_report(self) -> None:
        report = self._report
        if report.runs:
            print("", report.table(), *(f"\n{note}" for note in report.notes), sep="\n")
            report.finish()
            print(f"Saved in {report.folder}")

    def _measure(
        self, systems: list["System"], configs: Configs, load: BenchLoad, repeat: int
    ) -> None:
        from dflash_plugin.cli.load import measure

        temperature = load.temperature or 0.0  # The report's is that of requests which state none.
        results = measure(systems, self._sets, load, self._skipped)
        for (name, server, *_), figures in zip(systems, results, strict=True):
            command = server.command if isinstance(server, Server) else server.url
            self._report.add(
                name, configs.get(name), command, load.concurrency, temperature, figures
            )
            print(
                f"  {name}, concurrency {load.concurrency}, temperature {temperature:g}, "
                f"run {repeat + 1} of {self._arguments.repeats}: "
                f"{figures['tokens_per_second']:.1f} tokens/s",
                flush=True,
            )

    def run_on_url(self) -> int:
        with closing(
            running_server.connect(self._arguments.base_url, self._arguments.target)
        ) as server:
            from dflash_plugin.cli.load import System

            self._open_report(server.model, running_server.BASELINE)
            systems = [
                System(running_server.BASELINE, server, opts_out=True, is_shared=True),
                System("speculation on", server, is_shared=True),
            ]
            try:
                for load, repeat in _list_runs(self._arguments):
                    for system in () if repeat else systems:
                        _warm_up(system, load)
                    self._report.notes[:] = running_server.notes_on(server)
                    self._measure(systems, {}, load, repeat)
            finally:
                self._close_report()
        return 0

    def run_on_own_servers(self) -> int:
        arguments, configs = self._arguments, list_systems(self._arguments)
        if arguments.turn_by_turn or any(map(remembers, configs.values())):
            self._check_no_repeats()
        self._open_report(arguments.target, "plain")
        groups = [configs] if arguments.interleave else [dict([each]) for each in configs.items()]
        try:
            for group in groups:
                self._run_together(group)
        finally:
            self._close_report()
        if not self._report.runs:
            raise CommandError("No server started. The reasons are above.")
        name, best = self._report.best()
        if best is None:
            print("Plain decoding did best: leave out --speculative-config.")
        else:
            hint = ", with VLLM_PLUGINS leaving out dflash" if name.startswith("built-in") else ""
            print(f"Best here ({name}{hint}): --speculative-config {shlex.quote(json.dumps(best))}")
        return int(any(map(is_plugin, self._failed)))

    def _run_together(self, configs: Configs) -> None:
        """A server that remembers answers, or caches prompts, starts afresh for each run."""
        systems: dict[str, System] = {}
        with ExitStack() as running:
            stacks = {name: running.enter_context(ExitStack()) for name in configs}
            for load, repeat in _list_runs(self._arguments):
                fresh = [
                    name
                    for name, config in configs.items()
                    if name not in self._failed
                    and (name not in systems or load.is_by_turn or remembers(config))
                ]
                for name in fresh:
                    stacks[name].close()
                    systems.pop(name, None)
                    if system := self._start(stacks[name], name, configs):
                        systems[name] = system
                started = [systems[name] for name in configs if name in systems]
                for system in started:
                    if system.name in fresh or not repeat:
                        _warm_up(system, load)
                if started:
                    self._measure(started, configs, load, repeat)

    def _start(self, stack: ExitStack, name: str, configs: Configs) -> "System | None":
        from dflash_plugin.cli.load import System

        arguments = self._arguments
        # With no prefix cache, a repeat pays for its prompts.
        flags = [
            "--enable-prefix-caching" if arguments.turn_by_turn else "--no-enable-prefix-caching"
        ]
        is_builtin = name.startswith("built-in")
        server = Server(arguments.target, configs[name], flags + arguments.serve_args, is_builtin)
        print(f"{name}: {server.command}", flush=True)
        try:
            return System(name, stack.enter_context(server))
        except CommandError as error:
            print(f"Going on without {name}. {error}", file=sys.stderr, flush=True)
            self._report.notes.append(f"{name} is left out. {error}")
            self._failed.append(name)
            return None

    def _check_no_repeats(self) -> None:
        concurrency = max(self._arguments.max_concurrency)
        if concurrency > (count := sum(map(len, self._sets.values()))):
            raise UsageError(
                f"--max-concurrency is {concurrency}, but there are {count} prompts. Sending them "
                "again would favour suffix, history_tokens and the prefix cache. Give more "
                "prompts, or a lower number."
            )


def _check_arguments(arguments: argparse.Namespace) -> None:
    check_names(arguments)
    if not (arguments.base_url or arguments.target):
        raise UsageError("Give a TARGET to serve, or the --base-url of a running server.")
    for name in _FOR_OWN_SERVERS if arguments.base_url else ():
        if getattr(arguments, name):
            flag = "DRAFT" if name == "draft" else f"--{name.replace('_', '-')}"
            raise UsageError(f"--base-url takes the server as it runs. Leave out {flag}.")


def run(arguments: argparse.Namespace) -> int:
    _check_arguments(arguments)
    skipped = SkippedRecords()
    sets = read_sets(
        arguments.dataset_path, arguments.num_prompts, arguments.prompt_column, skipped
    )
    records = itertools.chain.from_iterable(sets.values())
    arguments.serve_args = [*arguments.serve_args, *flags_for_tools(records, arguments.serve_args)]
    try:
        if arguments.dry_run:
            loads = dict.fromkeys(load._replace(concurrency=1) for load, _ in _list_runs(arguments))
            print_requests(arguments.target, arguments.serve_args, sets, list(loads), skipped)
            return 0
        bench = _Bench(arguments, sets, skipped)
        return bench.run_on_url() if arguments.base_url else bench.run_on_own_servers()
    finally:
        skipped.tell_count()
