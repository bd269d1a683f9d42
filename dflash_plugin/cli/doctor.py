"""Check the install and, with no weights loaded, a `vllm serve` line or a target and any draft."""

import argparse
import io
import json
from contextlib import redirect_stdout
from dataclasses import asdict, replace

from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.cli.arguments import positive
from dflash_plugin.cli.errors import UsageError
from dflash_plugin.cli.forecast import forecast, forecast_wrapped
from dflash_plugin.cli.install_findings import install_findings, serves_on_cpu
from dflash_plugin.cli.offers import offers_for
from dflash_plugin.cli.pair_findings import pair_findings
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.cli.serve_line.cards import card
from dflash_plugin.cli.serve_line.words import ServeLine, environment, read_line
from dflash_plugin.cli.speculative import speculative_settings
from dflash_plugin.cli.subfolder import with_subfolder_draft
from dflash_plugin.cli.wrapped_findings import with_method, wrapped_findings
from dflash_plugin.options.schema import asks_for_lookup
from dflash_plugin.options.wrapped import METHOD_NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = "a folder, its config.json, or an id on the hub"
    parser.add_argument(
        "target", nargs="?", help=f"a whole vllm serve line, or its YAML file; or {model}"
    )
    parser.add_argument("draft", nargs="?", help=model)
    parser.add_argument(
        "--card", type=card, help="say whether it fits this GPU, such as H100 or 48GiB"
    )
    parser.add_argument(
        "--as-given", action="store_true", help="do not try a line with the full preset"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--num-speculative-tokens", type=positive, metavar="K")
    parser.add_argument(
        "--speculative-config",
        type=speculative_settings,
        default={},
        metavar="JSON",
        help="as for vllm serve; its keys win over DRAFT and K",
    )
    for kind in ("tensor", "data", "pipeline"):
        parser.add_argument(f"--{kind}-parallel-size", type=positive, default=1, metavar="N")
    parser.add_argument("--dtype", help="as for vllm serve; the default is the target's")
    parser.add_argument("--kv-cache-dtype", help="as for vllm serve")
    parser.add_argument("--revision", help="of the draft")
    parser.add_argument("--require-gpu", action="store_true", help="fail if vLLM would use the CPU")
    parser.add_argument(
        "--run-kernels", action="store_true", help="also run each kernel against its reference"
    )


def run(arguments: argparse.Namespace) -> int:
    line = _line_of(arguments)
    with environment(line.variables if line else {}), redirect_stdout(io.StringIO()):  # vLLM's log.
        findings = list(install_findings(arguments.require_gpu, arguments.run_kernels))
        on_gpu = bool(arguments.require_gpu or arguments.card or not serves_on_cpu())
        if line:
            findings += _check_line(line, arguments, on_gpu, findings)
        elif arguments.target:
            findings += _deployment(_serve_args_of(arguments), on_gpu)
    will_serve = all(finding.level != "error" for finding in findings)
    if arguments.json:
        print(
            json.dumps(
                {"version": 1, "ok": will_serve, "findings": list(map(asdict, findings))}, indent=2
            )
        )
    else:
        for finding in findings:
            print(f"{finding.level:8}{finding.check}: {finding}")
    return 0 if will_serve else 1


def _line_of(arguments: argparse.Namespace) -> ServeLine | None:
    """Only the engine's config can tell what fits a card, so `--card` makes a line of a pair."""
    if not arguments.target:
        if arguments.speculative_config or arguments.card:
            flag = "--card" if arguments.card else "--speculative-config"
            raise UsageError(f"{flag} needs a target. Give it as the first argument.")
        return None
    serve_args, line = _serve_args_of(arguments), read_line(arguments.target)
    has_flags = replace(serve_args, speculative={}) != ServeArgs(arguments.target)
    if line and (has_flags or any(serve_args.speculative.values())):
        raise UsageError(
            "A serve line takes no DRAFT, and none of vLLM's flags beside it. Put them in the line."
        )
    if line or not arguments.card:
        return line
    if (words := serve_args.serve_words()) is None:
        raise UsageError(
            f"--card needs the target's folder or id, and {arguments.target} is a file."
        )
    return ServeLine({}, words)


def _check_line(
    line: ServeLine, arguments: argparse.Namespace, on_gpu: bool, install: list[Finding]
) -> list[Finding]:
    if any(each.level == "error" for each in install):
        return []  # vLLM would not run the plugin as the server should.
    # This machine's own GPUs may be fewer than the line needs, or others than the card.
    with environment({"DFLASH_PLUGIN_CPU": "1"} if arguments.card else {}):
        from dflash_plugin.cli.serve_line.findings import check_line

        return check_line(line, arguments.card, on_gpu, tries_full=not arguments.as_given)


def _serve_args_of(arguments: argparse.Namespace) -> ServeArgs:
    named = {
        "model": arguments.draft,
        "num_speculative_tokens": arguments.num_speculative_tokens,
        "revision": arguments.revision,
    }
    return ServeArgs(
        target=arguments.target,
        speculative=named | with_method(arguments.speculative_config),
        tp_size=arguments.tensor_parallel_size,
        dp_size=arguments.data_parallel_size,
        pp_size=arguments.pipeline_parallel_size,
        dtype=arguments.dtype,
        cache_dtype=arguments.kv_cache_dtype,
    )


def _deployment(serve_args: ServeArgs, on_gpu: bool) -> list[Finding]:
    if (method := serve_args.method) not in METHOD_NAMES:
        message = f"The method is {method!r}, which vLLM serves without the plugin."
        return [Finding("warning", "method", message)]
    try:
        found = with_subfolder_draft(serve_args)
    except DraftError as error:
        return [Finding("error", "target", str(error))]
    if any(serve_args.speculative.values()):
        return _forecast(found, on_gpu)
    pair = pair_findings(found, found.draft) if found.draft else []
    offers = offers_for(serve_args)
    if any(each.level == "error" for each in pair):
        offers = [each for each in offers if each.check != "subfolder"]
    return pair + offers


def _forecast(serve_args: ServeArgs, on_gpu: bool) -> list[Finding]:
    if serve_args.method != "dflash":
        findings = wrapped_findings(serve_args)
        return findings + (
            forecast_wrapped(serve_args, on_gpu) if findings[-1].level == "ok" else []
        )
    if serve_args.draft:
        findings = pair_findings(serve_args, serve_args.draft)
        if findings[-1].check == "pair" and findings[-1].level == "warning" and serve_args.has_key:
            return findings + forecast_wrapped(serve_args, on_gpu)  # vLLM's class loads it.
        if findings[-1].level != "ok":
            return findings
        draft = read_draft(serve_args.draft, serve_args.speculative["revision"])
        return [*findings, *forecast(serve_args, draft, on_gpu)]
    findings = offers_for(serve_args)
    if findings[0].level == "error":
        return findings
    if not serve_args.speculative.get("speculator_options"):
        if not serve_args.speculative.get("method"):
            return findings
        message = "The config has no model, and the target has no draft in dflash/."
        return [Finding("error", "pair", message, "Use one of these commands."), *findings]
    if not asks_for_lookup(serve_args.speculative["speculator_options"]):
        fix = 'Give a draft, or add "lookup": true to them.'
        return [Finding("error", "lookup", "speculator_options has no draft to apply to.", fix)]
    return forecast(serve_args, None, on_gpu)
