"""Does all that `vllm serve` does with a line before it loads a weight."""

import argparse
import copy
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from functools import cache
from typing import Any, NamedTuple

from pydantic import ValidationError
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from dflash_plugin.cli.errors import CommandError, UsageError
from dflash_plugin.cli.serve_line.cards import Card
from dflash_plugin.cli.serve_line.words import ServeLine
from dflash_plugin.cpu.as_gpu import configuring_for_gpu
from dflash_plugin.engine.log import logger


class Configured(NamedTuple):
    config: VllmConfig
    warnings: list[str]  # The plugin's own, as the server would log them.


@contextmanager
def _our_warnings() -> Iterator[list[str]]:
    """By a filter, since vLLM replaces the handlers as it builds a config."""
    lines: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.getMessage() not in lines:
            lines.append(record.getMessage())
        return True

    logger.addFilter(keep)
    try:
        yield lines
    finally:
        logger.removeFilter(keep)


@cache
def _parser() -> FlexibleArgumentParser:
    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def parse(line: ServeLine) -> argparse.Namespace:
    try:
        with redirect_stderr(io.StringIO()) as complaint:
            arguments = _parser().parse_args(["serve", *line.words])
        ServeSubcommand().validate(arguments)
    except (SystemExit, Exception) as error:  # Its checks share no base class.
        cause = (
            complaint.getvalue().rpartition("error: ")[2]
            if isinstance(error, SystemExit)
            else error
        )
        raise UsageError(
            f"vLLM refuses the line: {str(cause).strip()} (doctor's own flags go before the line)"
        ) from None
    if arguments.model_tag is not None:
        vars(arguments)["model"] = arguments.model_tag
    return arguments


def speculative_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """With those that flags of their own give."""
    flags = {
        "method": "spec_method",
        "model": "spec_model",
        "num_speculative_tokens": "spec_tokens",
    }
    settings = {key: x for key, flag in flags.items() if (x := getattr(arguments, flag, None))}
    given = arguments.speculative_config or {}
    return settings | {key.replace("-", "_"): value for key, value in given.items()}


def configure(arguments: argparse.Namespace, card: Card | None) -> Configured:
    """Raises `CommandError` where the server would not start."""
    platform = configuring_for_gpu(*card) if card and current_platform.is_cpu() else nullcontext()
    try:
        with platform, _our_warnings() as warnings:
            engine_args = AsyncEngineArgs.from_cli_args(copy.deepcopy(arguments))
            config = engine_args.create_engine_config(
                UsageContext.OPENAI_API_SERVER, headless=arguments.headless
            )
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, each['loc']))} {each['msg']}" for each in error.errors())
        raise CommandError(" ".join(causes).replace("Value error, ", "").strip()) from None
    except Exception as error:
        raise CommandError(str(error) or repr(error)) from None
    return Configured(config, warnings)
