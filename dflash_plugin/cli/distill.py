"""Train a draft for a target, or fine-tune one."""

import argparse
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from dflash_plugin.cli.arguments import add_prompt_files, not_negative, number, positive
from dflash_plugin.cli.errors import UsageError
from dflash_plugin.cli.prompts import Request, SkippedRecords, find_files, stream_records
from dflash_plugin.distill.settings import Conversations, Settings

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


_DEFAULTS = Settings("", Path())


def _add(group: argparse._ArgumentGroup, flag: str, text: str, **how: Any) -> None:
    """Its default is that of the field of `Settings` with its name."""
    default = getattr(_DEFAULTS, flag.removeprefix("--").replace("-", "_"))
    if default:
        text += f"; default: {default}"
    group.add_argument(flag, default=default, help=text, **how)


def _add_run(group: argparse._ArgumentGroup) -> None:
    text = "for answering and training, in this start"
    _add(group, "--time-limit", text, type=_above_zero, metavar="MINUTES")
    text = (
        "to resume from; its answers are kept for another run. Default: beside --out, and removed "
        "at the end"
    )
    _add(group, "--work-dir", text, type=Path, metavar="DIR")
    _add(group, "--save-every", "between checkpoints", type=not_negative, metavar="SECONDS")
    _add(group, "--seed", "of prompts, weights and batches", type=_seed, metavar="N")
    _add(group, "--overwrite", "replace a draft that we wrote in --out", action="store_true")


def _add_target(group: argparse._ArgumentGroup) -> None:
    _add(group, "--revision", "on the hub", metavar="NAME")
    text = "let transformers run the target's own code"
    _add(group, "--trust-remote-code", text, action="store_true")
    _add(group, "--device", "where to run", choices=("auto", "cpu", "cuda"))
    text = "auto is the target's own, or float32 on a CPU with no units for that"
    _add(group, "--dtype", text, choices=("auto", "float32", "bfloat16", "float16"))


def _add_answers(group: argparse._ArgumentGroup) -> None:
    text = (
        "default: all that are given, or else 2048 of the target's own, or as many as "
        "--time-limit allows"
    )
    _add(group, "--num-prompts", text, type=_two_or_more, metavar="N")
    _add(group, "--output-len", "the most tokens in an answer", type=_two_or_more, metavar="N")
    text = "the most tokens in a prompt with its answer"
    _add(group, "--max-model-len", text, type=positive, metavar="N")
    text = "leave out prompts that are too long; with --no-, stop at the first"
    _add(group, "--skip-overlong", text, action=argparse.BooleanOptionalAction)
    text = "as you serve, such as enable_thinking"
    _add(group, "--chat-template-kwargs", text, type=_json_object, metavar="JSON")
    _add(group, "--max-num-seqs", "prompts answered at once", type=positive, metavar="N")
    text = "of disk for the target's hidden states; those that do not fit are computed again"
    _add(group, "--cache-gb", text, type=not_negative, metavar="GB")


def _add_draft(group: argparse._ArgumentGroup) -> None:
    _add(group, "--init", "fine-tune this draft", metavar="DRAFT")
    _add(group, "--kind", "of a new draft; default: dflash2", choices=("dflash2", "dflash"))
    text = (
        "keys of a new draft's config, such as num_hidden_layers, block_size, target_layer_ids "
        "and attention_mode"
    )
    _add(group, "--draft-config", text, type=_json_object, metavar="JSON")
    text = "default: enough to visit each answer token about twice"
    _add(group, "--steps", text, type=positive, metavar="N")
    _add(group, "--batch-size", "answers in a step, for each process", type=positive, metavar="N")
    _add(group, "--anchors", "blocks in each of those answers", type=positive, metavar="N")
    text = "a step's size, as a share of each tensor's; default: 0.08, or 0.02 with --init"
    _add(group, "--learning-rate", text, type=_above_zero, metavar="RATE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a folder, or an id on the hub")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the folder to create"
    )
    add_prompt_files(parser, default="the target's own")
    _add_run(parser.add_argument_group("the run"))
    _add_target(parser.add_argument_group("the target"))
    _add_answers(parser.add_argument_group("the answers"))
    _add_draft(parser.add_argument_group("the draft"))


def _read_requests(
    paths: list[Path], column: str | None, skipped: SkippedRecords
) -> Iterator[tuple[str, Request]]:
    files = find_files(paths)
    for path in files:
        # Name a bad file before the slow imports. A pipe can be read only once.
        if path.is_file() or not path.exists():
            deque(stream_records(path, column, SkippedRecords(is_quiet=True)), maxlen=0)
    return _first_turns(files, column, skipped)


def _first_turns(
    files: list[Path], column: str | None, skipped: SkippedRecords
) -> Iterator[tuple[str, Request]]:
    for path in files:
        count = 0
        for record in stream_records(path, column, skipped):
            count += bool(record.next_turns)
            yield record.place, record.request
        if count:
            skipped.tell(
                f"{path}: {count} records have turns with no answer. Only the first is used."
            )
    skipped.tell_count()


def run(arguments: argparse.Namespace) -> int:
    settings = Settings(
        **{field.name: getattr(arguments, field.name) for field in fields(Settings)}
    )
    if settings.init and (settings.kind or settings.draft_config):
        raise UsageError("--init keeps its draft's shape. Leave out --kind and --draft-config.")
    conversations = None
    if arguments.dataset_path:
        skipped = SkippedRecords(is_quiet=os.environ.get("RANK", "0") != "0")  # Under torchrun.
        requests = _read_requests(arguments.dataset_path, arguments.prompt_column, skipped)
        conversations = Conversations(requests, skipped.add)

    from dflash_plugin.distill.run import distill

    try:
        distill(settings, conversations)
    except KeyboardInterrupt:
        print("\nRun the same command again to resume.", file=sys.stderr)
        raise
    return 0
