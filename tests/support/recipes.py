"""The serving recipes, and the commands that they would run."""

import shlex
import subprocess
from functools import cache

from tests.support.warm import ENV, ROOT

RECIPES = {
    path.stem: path
    for path in sorted((ROOT / "recipes").glob("*.sh"))
    if "dflash-plugin launch" in path.read_text()
}
_NEEDED = {"MASTER_ADDR": "first", "ROLE": "decode", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}


def dry_run(name, *arguments, **env):
    """`doctor`'s words, and `vllm serve`'s."""
    command, env = [RECIPES[name], "--dry-run", *arguments], ENV | _NEEDED | env
    run = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return [shlex.split(line) for line in run.stdout.splitlines()]


@cache
def vllms_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    ServeSubcommand().subparser_init((parser := FlexibleArgumentParser()).add_subparsers())
    return parser


def header_lines(name, topic):
    lines = RECIPES[name].read_text().splitlines()
    return [line.removeprefix(f"# {topic}: ") for line in lines if line.startswith(f"# {topic}: ")]


def flags_for_full(name):
    """As its header shows them."""
    (line,) = header_lines(name, "Full")
    script, *flags = shlex.split(line)
    assert script == f"recipes/{name}.sh"
    return flags
