"""List the recipes, or print one. A printed recipe is a script that needs no checkout."""

import argparse
import difflib
import re
from pathlib import Path

from dflash_plugin.cli.errors import UsageError

_FOLDER = Path(__file__).parents[1] / "recipes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="default: list them all")


def run(arguments: argparse.Namespace) -> int:
    scripts = {path.stem: path.read_text() for path in sorted(_FOLDER.glob("*.sh"))}
    if arguments.name is None:
        width = max(map(len, scripts))
        for name, script in scripts.items():
            title = script.splitlines()[1].removeprefix("# ")
            hardware = re.findall(r"^# Hardware: (.*)", script, re.MULTILINE)[0]
            print(f"{name:{width}}  {title} Hardware: {hardware}")
        return 0
    name = Path(arguments.name).name.lower().removesuffix(".sh")
    if name not in scripts:
        close = difflib.get_close_matches(name, scripts, 1)
        fix = f"Did you mean {close[0]}?" if close else "`dflash-plugin recipe` lists them."
        raise UsageError(f"There is no recipe {arguments.name!r}. {fix}")
    print(scripts[name], end="")
    return 0
