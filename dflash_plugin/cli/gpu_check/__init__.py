"""Check the kernels on this GPU, and time steps beside plain decoding's and vLLM's DFlash."""

import argparse
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from dflash_plugin.cli.errors import CommandError, UsageError
from dflash_plugin.cli.gpu_check.folder import run_parts
from dflash_plugin.cli.gpu_check.parts import LEAST_GIBIBYTES, Part, list_parts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("gpu-check"),
        help="for the report and logs; a second run does only what is missing (default: gpu-check)",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="PREFIX",
        help="parts, by their names' starts; `first` is the kernels and the main comparison",
    )


def _describe_gpu() -> tuple[dict[str, str], float]:
    """What the results depend on, and the GPU's memory in GiB."""
    import torch

    if not torch.cuda.is_available():
        raise CommandError("gpu-check needs an NVIDIA GPU, and torch finds none.")
    gpu = torch.cuda.get_device_properties(0)
    versions = {x: metadata.version(x) for x in ("dflash-plugin", "vllm", "torch", "triton")}
    return {"GPU": gpu.name, "CUDA": str(torch.version.cuda), **versions}, gpu.total_memory / 2**30


def run(arguments: argparse.Namespace, more_parts: Sequence[Part] = ()) -> int:
    machine, gibibytes = _describe_gpu()
    parts = [*list_parts(gibibytes), *more_parts]
    for prefix in arguments.only or ():
        if not any(part.name.startswith(prefix) for part in parts):
            names = ", ".join(part.name for part in parts)
            raise UsageError(f"--only: no part starts with {prefix!r}. They are {names}.")
    for name, least in LEAST_GIBIBYTES.items():
        if gibibytes < least:
            print(f"Leaving out {name}, which needs {least} GiB; this GPU has {gibibytes:.0f}.")
    chosen = [part for part in parts if part.name.startswith(tuple(arguments.only or [""]))]
    return int(not run_parts(chosen, arguments.folder, machine))
