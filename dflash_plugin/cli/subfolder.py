"""Finds the draft that a server would take from a folder of the target, as MiMo ships its own."""

from dataclasses import replace

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.cli.wrapped_findings import with_method
from dflash_plugin.options.schema import asks_for_lookup_alone


def with_subfolder_draft(serve_args: ServeArgs) -> ServeArgs:
    settings = dict(serve_args.speculative)
    name = settings.pop("subfolder", None)
    if name and serve_args.draft:
        raise DraftError(f"subfolder is {name!r}, and model is also given. Leave out one of them.")
    is_lookup = serve_args.method == "dflash" and asks_for_lookup_alone(
        settings.get("speculator_options")
    )
    if not name and (serve_args.draft or is_lookup or serve_args.method == "mtp"):
        return serve_args
    if draft := source.find_subfolder(serve_args.target, name or serve_args.method):
        return replace(serve_args, speculative=with_method(settings | {"model": draft}))
    if name:
        raise DraftError(f"{serve_args.target} has no {name}/config.json. Give the draft as model.")
    return serve_args
