"""Time plain decoding, ngram, vLLM's own speculator and the plugin, through real servers."""

import argparse
import itertools
import json
import shlex
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dflash_plugin.cli.arguments import (
    add_deployment,
    builtin_config,
    check_system,
    for_plugin,
    is_wrapped,
    not_negative,
    plugin_config,
    positive,
    share,
)
from dflash_plugin.cli.errors import UsageError
from dflash_plugin.cli.prompts import DEFAULT_PROMPTS, Request, read_sets, stream_requests
from dflash_plugin.cli.replay import OUTPUT_LEN, BenchLoad, flags_for_tools
from dflash_plugin.cli.report import Report
from dflash_plugin.cli.server import Server
from dflash_plugin.cli.speculative import speculative_settings
from dflash_plugin.options.schema import MAX_NODES

_NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 8,
}
_SUFFIX = {"method": "suffix", "num_speculative_tokens": 8}
_STANDARD = ("plain", "ngram", "built-in", "plugin")
_WARM_UP_PROMPTS = 6


def _variant(text: str) -> tuple[str, dict[str, Any]]:
    name, equals, settings = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=JSON")
    changes = speculative_settings(settings)
    if changes.get("speculator_options") is not None and not _is_plugin(name):
        raise argparse.ArgumentTypeError(
            f"{name!r} runs without the plugin, so it takes no speculator_options. Leave them out, "
            "or use a NAME that starts with none of 'ngram', 'suffix' and 'built-in'."
        )
    return name, changes


def _is_plugin(name: str) -> bool:
    return not name.startswith(("ngram", "suffix", "built-in"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deployment(parser)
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
        help="print the requests, one JSON object to a line, and start nothing",
    )
    parser.add_argument("--repeats", type=positive, default=3, metavar="N", help="default: 3")
    parser.add_argument(
        "--add",
        type=_variant,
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


def _check_names(arguments: argparse.Namespace) -> None:
    added = [name for name, _ in arguments.add]
    names = dict.fromkeys([*_STANDARD, "suffix", *added])
    if unknown := set(arguments.skip) - set(names):
        raise UsageError(f"--skip names {min(unknown)!r}; the systems are {', '.join(names)}.")


def _check_system(target: str, name: str, speculative: dict[str, Any]) -> None:
    depth = int(speculative.get("num_speculative_tokens", 0))
    if speculative["method"] != "ngram" and _is_plugin(name) and depth > MAX_NODES:
        raise UsageError(f"{name}: num_speculative_tokens is {depth}; the most is {MAX_NODES}.")
    check_system(target, speculative)


def _remembers(speculative: dict[str, Any] | None) -> bool:
    """Whether it would look up a prompt's answer, if it were sent that prompt again."""
    settings = speculative or {}
    has_history = (settings.get("speculator_options") or {}).get("history_tokens")
    return bool(has_history) or settings.get("method") == "suffix"


def _systems(arguments: argparse.Namespace) -> dict[str, dict[str, Any] | None]:
    """Each is checked here, so that none fails after others were timed."""
    builtin = builtin_config(arguments)
    plugin = plugin_config(arguments, builtin)
    systems = dict(zip(_STANDARD, (None, _NGRAM, builtin, for_plugin(plugin)), strict=True))
    if arguments.draft is None and not is_wrapped(builtin):
        del systems["built-in"]
    if _remembers(plugin):
        systems["suffix"] = _SUFFIX
    for name, changes in arguments.add:
        if _is_plugin(name):
            systems[name] = for_plugin(plugin | changes)
        elif name.startswith("ngram"):
            systems[name] = _NGRAM | changes
        elif name.startswith("suffix"):
            systems[name] = _SUFFIX | changes
        else:
            systems[name] = builtin | changes
    chosen = {name: config for name, config in systems.items() if name not in arguments.skip}
    if not chosen:
        raise UsageError("--skip leaves nothing to run.")
    for name, config in chosen.items():
        if config is not None:
            _check_system(arguments.target, name, config)
    return chosen


def _start(
    running: ExitStack, arguments: argparse.Namespace, name: str, speculative: dict[str, Any] | None
) -> Server:
    flags = ["--no-enable-prefix-caching", *arguments.serve_args]  # So a repeat pays for prompts.
    server = Server(arguments.target, speculative, flags, builtin=name.startswith("built-in"))
    print(f"{name}: {server.command}", flush=True)
    return running.enter_context(server)


def _warm_up(server: Server, load: BenchLoad) -> None:
    from dflash_plugin.cli.load import send_all

    prompts = [request for _, request in stream_requests(DEFAULT_PROMPTS)][-_WARM_UP_PROMPTS:]
    length = (load.length or OUTPUT_LEN) // (1 + load.concurrency // 8) + 1
    burst = itertools.islice(itertools.cycle(prompts), max(load.concurrency, len(prompts)))
    send_all(server, list(burst), load._replace(length=length))


def _run_loads(
    arguments: argparse.Namespace,
    sets: dict[str, list[Request]],
    systems: dict[str, dict[str, Any] | None],
    report: Report,
) -> None:
    """A server that remembers answers starts afresh for each run."""
    from dflash_plugin.cli.load import measure

    runs = itertools.product(
        arguments.max_concurrency, arguments.temperature, range(arguments.repeats)
    )
    servers: dict[str, Server] = {}
    with ExitStack() as running:
        stacks = {name: running.enter_context(ExitStack()) for name in systems}
        for concurrency, temperature, repeat in runs:
            load = BenchLoad(concurrency, temperature, arguments.top_p, arguments.output_len)
            fresh = [name for name in systems if name not in servers or _remembers(systems[name])]
            for name in fresh:
                stacks[name].close()
                servers[name] = _start(stacks[name], arguments, name, systems[name])
            for name in fresh if repeat else systems:
                _warm_up(servers[name], load)
            temperature = temperature or 0.0  # The report's is that of requests which state none.
            results = measure(list(servers.values()), sets, load)
            for (name, server), figures in zip(servers.items(), results, strict=True):
                report.add(name, systems[name], server.command, concurrency, temperature, figures)
                print(
                    f"  {name}, concurrency {concurrency}, temperature {temperature:g}, "
                    f"run {repeat + 1} of {arguments.repeats}: "
                    f"{figures['tokens_per_second']:.1f} tokens/s",
                    flush=True,
                )


def _check_no_repeats(arguments: argparse.Namespace, sets: dict[str, list[Request]]) -> None:
    if (concurrency := max(arguments.max_concurrency)) > (count := sum(map(len, sets.values()))):
        raise UsageError(
            f"--max-concurrency is {concurrency}, but there are {count} prompts. Sending them "
            "again would favour suffix and history_tokens. Give more prompts, or a lower number."
        )


def _print_requests(arguments: argparse.Namespace, sets: dict[str, list[Request]]) -> None:
    for temperature in arguments.temperature:
        load = BenchLoad(
            temperature=temperature, top_p=arguments.top_p, length=arguments.output_len
        )
        for requests in sets.values():
            for place, request in enumerate(requests):
                print(json.dumps(load.body_of(request, place)))


def run(arguments: argparse.Namespace) -> int:
    _check_names(arguments)
    sets = read_sets(arguments.dataset_path, arguments.num_prompts, arguments.prompt_column)
    if arguments.dry_run:
        _print_requests(arguments, sets)
        return 0
    requests = itertools.chain.from_iterable(sets.values())
    arguments.serve_args = [*arguments.serve_args, *flags_for_tools(requests, arguments.serve_args)]
    systems = _systems(arguments)
    if any(map(_remembers, systems.values())):
        _check_no_repeats(arguments, sets)
    report = Report(
        arguments.result_dir or Path(time.strftime("bench-%Y%m%d-%H%M%S")), arguments.target
    )
    groups = [systems] if arguments.interleave else [dict([item]) for item in systems.items()]
    try:
        for group in groups:
            _run_loads(arguments, sets, group, report)
    finally:
        if report.runs:
            print(f"\n{report.table()}")
            report.finish()
            print(f"Saved in {report.folder}")
    name, best = report.best()
    if best is None:
        print("Plain decoding did best: leave out --speculative-config.")
    else:
        hint = ", with VLLM_PLUGINS leaving out dflash" if name.startswith("built-in") else ""
        print(f"Best here ({name}{hint}): --speculative-config {shlex.quote(json.dumps(best))}")
    return 0
