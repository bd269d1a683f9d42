"""The `dflash-plugin` command. Each subcommand has a file, with `add_arguments` and `run`."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.cli import (
    bench,
    check,
    convert,
    demo,
    distill,
    doctor,
    gpu_check,
    launch,
    recipe,
)
from dflash_plugin.cli.errors import CommandError, UsageError
from dflash_plugin.cli.serve_line.words import as_one_argument
from dflash_plugin.distill.errors import DistillError, SettingsError
from dflash_plugin.outputs.errors import OutputError


def _stop_as_after_ctrl_c() -> None:
    """A signal that the parent ignores, as nohup does, stays ignored here and in our servers."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "dflash-plugin", description="DFlash speculative decoding for vLLM."
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {metadata.version('dflash-plugin')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, doctor, recipe, launch, convert, bench, check, gpu_check, distill):
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(as_one_argument(words) if words[:1] == ["doctor"] else words)
    return run_command(lambda: arguments.run(arguments))


def run_command(run: Callable[[], int]) -> int:
    """Its exit status. A failure that the user can mend is printed with no traceback."""
    _stop_as_after_ctrl_c()
    try:
        return run()
    except (UsageError, SettingsError) as error:
        print(f"dflash-plugin: {error}", file=sys.stderr)
        return 2
    except (CommandError, DistillError, DraftError, OutputError, OSError) as error:
        print(f"dflash-plugin: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\ndflash-plugin: interrupted", file=sys.stderr)
        return 130
