"""Train a draft for a target, or fine-tune one."""

import argparse
import itertools
import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from dflash_plugin.cli.arguments import not_negative, number, positive
from dflash_plugin.cli.errors import UsageError
from dflash_plugin.cli.prompts import find_files, stream_prompts
from dflash_plugin.distill.settings import Settings

_above_zero = number(float, lambda value: value > 0, "a number above 0")
_two_or_more = number(int, lambda value: value > 1, "a whole number of 2 or more")
_seed = number(int, lambda value: 0 <= value < 1 << 32, "a whole number from 0 to 2**32 - 1")


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


_FLAGS: dict[str, list[tuple[str, Any, str, str]]] = {
    "the run": [
        ("--time-limit", _above_zero, "MINUTES", "for answering and training, in this start"),
        ("--work-dir", Path, "DIR", "to resume from; its answers are kept for another run. "
         "Default: beside --out, and removed at the end"),
        ("--save-every", not_negative, "SECONDS", "between checkpoints"),
        ("--seed", _seed, "N", "of prompts, weights and batches"),
        ("--overwrite", bool, "", "replace a draft that we wrote in --out"),
    ],
    "the target": [
        ("--revision", str, "NAME", "on the hub"),
        ("--trust-remote-code", bool, "", "let transformers run the target's own code"),
        ("--device", ("auto", "cpu", "cuda"), "", "where to run"),
        ("--dtype", ("auto", "float32", "bfloat16", "float16"), "", "auto is float32 on a CPU"),
    ],
    "the answers": [
        ("--num-prompts", _two_or_more, "N", "default: all that are given, or else 2048 of the "
         "target's own, or as many as --time-limit allows"),
        ("--output-len", _two_or_more, "N", "the most tokens in an answer"),
        ("--max-model-len", positive, "N", "the most tokens in a prompt with its answer"),
        ("--skip-overlong", bool, "", "leave out prompts that are too long, and do not stop"),
        ("--chat-template-kwargs", _json_object, "JSON", "as you serve, such as enable_thinking"),
        ("--max-num-seqs", positive, "N", "prompts answered at once"),
        ("--cache-gb", not_negative, "GB", "of disk for the target's hidden states; "
         "those that do not fit are computed again"),
    ],
    "the draft": [
        ("--init", str, "DRAFT", "fine-tune this draft"),
        ("--kind", ("dflash2", "dflash"), "", "of a new draft; default: dflash2"),
        ("--draft-config", _json_object, "JSON", "keys of a new draft's config, such as "
         "num_hidden_layers, block_size and target_layer_ids"),
        ("--steps", positive, "N", "default: enough to visit each answer token about twice"),
        ("--batch-size", positive, "N", "answers in a step, for each process"),
        ("--anchors", positive, "N", "blocks in each of those answers"),
        ("--learning-rate", _above_zero, "RATE", "a step's size, as a share of each tensor's; "
         "default: 0.08, or 0.02 with --init"),
    ],
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a folder, or an id on the hub")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the folder to create"
    )
    parser.add_argument(
        "--dataset-path", type=Path, nargs="+", metavar="PATH",
        help="JSONL or text files of prompts, or folders of them; default: the target's own",
    )  # fmt: skip
    defaults = Settings("", Path())
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for flag, kind, metavar, text in flags:
            default = getattr(defaults, flag[2:].replace("-", "_"))
            text += f"; default: {default}" * bool(default)
            if kind is bool:
                group.add_argument(flag, action="store_true", help=text)
            elif isinstance(kind, tuple):
                group.add_argument(flag, choices=kind, default=default, help=text)
            else:
                group.add_argument(flag, type=kind, default=default, metavar=metavar, help=text)


def run(arguments: argparse.Namespace) -> int:
    settings = Settings(
        **{field.name: getattr(arguments, field.name) for field in fields(Settings)}
    )
    if settings.init and (settings.kind or settings.draft_config):
        raise UsageError("--init keeps its draft's shape. Leave out --kind and --draft-config.")
    conversations = None
    if arguments.dataset_path:
        files = find_files(arguments.dataset_path)
        for path in files:  # Name a bad line before the slow imports. A pipe can be read only once.
            for _ in stream_prompts(path) if path.is_file() or not path.exists() else ():
                pass
        conversations = itertools.chain.from_iterable(map(stream_prompts, files))

    from dflash_plugin.distill.run import distill

    try:
        distill(settings, conversations)
    except KeyboardInterrupt:
        print("\nRun the same command again to resume.", file=sys.stderr)
        raise
    return 0
