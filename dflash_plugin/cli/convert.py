"""Write a draft of any supported layout, GGUF included, as a z-lab safetensors folder."""

import argparse
from pathlib import Path

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import BuiltinOnly
from dflash_plugin.cli.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a .gguf file, a folder, or an id on the hub")
    parser.add_argument("destination", metavar="DST", type=Path, help="the folder to create")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a draft that we wrote in DST"
    )
    parser.add_argument("--revision", help="of SRC on the hub")


def run(arguments: argparse.Namespace) -> int:
    from dflash_plugin.checkpoint.from_gguf import read_gguf
    from dflash_plugin.checkpoint.stored import read_safetensors
    from dflash_plugin.outputs.draft_folder import DraftFolder

    path, destination = source.local_path(arguments.source), arguments.destination
    folder = DraftFolder(destination, arguments.overwrite, inputs=[path] if path else [])
    folder.check()
    try:
        is_gguf = path is not None and source.is_gguf(path)
        draft = (
            read_gguf(path)
            if path and is_gguf
            else read_safetensors(arguments.source, arguments.revision)
        )
    except BuiltinOnly as why:
        raise CommandError(f"{arguments.source} cannot be converted, because {why}.") from None
    folder.write(draft)
    if draft.unread:
        print(
            f"These keys are kept, though the plugin does not read them: {', '.join(draft.unread)}."
        )
    print(f"Wrote {destination}. Serve it with num_speculative_tokens {draft.spec.trained_depth}.")
    return 0
