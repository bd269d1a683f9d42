"""Lists what the plugin rests on and a vLLM has changed. It exits with 1 if there is anything."""

import argparse
from pathlib import Path

from dflash_plugin.porting.changes import find_changes, write_record
from dflash_plugin.porting.vllm_source import SourceError, VllmSource


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m dflash_plugin.porting", description=__doc__)
    parser.add_argument(
        "vllm", nargs="?", type=Path, help="a wheel or a source folder (default: the installed one)"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--against", metavar="VERSION", help="a tested release (default: the closest one before it)"
    )
    action.add_argument("--record", action="store_true", help="keep this release as a tested one")
    arguments = parser.parse_args(argv)
    try:
        source = VllmSource(arguments.vllm) if arguments.vllm else VllmSource.installed()
        if arguments.record:
            print(f"Wrote {write_record(source)}")
            return 0
        version, changes = find_changes(source, arguments.against)
    except SourceError as error:
        parser.error(str(error))
    for change in changes:
        print(f"{change.name} {change.what}", *change.files, sep="\n    ")
    print(f"Changes since vLLM {version} that the plugin rests on: {len(changes)}")
    return int(bool(changes))


if __name__ == "__main__":
    raise SystemExit(main())
