"""The `dflash-plugin` command. Each subcommand has a file, with `add_arguments` and `run`."""

import argparse
import signal
import sys
from collections.abc import Sequence

from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.cli import bench, check, convert, demo, distill, doctor
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.distill.errors import DistillError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "dflash-plugin", description="DFlash speculative decoding for vLLM."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, doctor, convert, bench, check, distill):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    for number in (signal.SIGTERM, signal.SIGHUP):  # Clean up as after Ctrl-C.
        signal.signal(number, signal.default_int_handler)
    try:
        return arguments.run(arguments)
    except (CommandError, DistillError, DraftError, OSError) as error:
        print(f"dflash-plugin: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\ndflash-plugin: interrupted", file=sys.stderr)
        return 130
