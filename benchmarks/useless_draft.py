"""Writes a draft that predicts nothing: `python -m benchmarks.useless_draft DIR`.

It is the bundled draft with each tensor's values shuffled, so that it costs the same to run.
"""

import argparse
from pathlib import Path

import torch

from dflash_plugin.checkpoint.stored import StoredDraft, read_safetensors, write_draft
from harness.pairs import BUNDLED


def shuffled(tensor: torch.Tensor) -> torch.Tensor:
    order = torch.randperm(tensor.numel())
    return tensor.flatten()[order].view_as(tensor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="one that does not exist yet")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists. Name a new folder.")

    torch.manual_seed(0)
    bundled = read_safetensors(str(BUNDLED))
    tensors = {name: shuffled(tensor) for name, tensor in bundled.tensors.items()}
    write_draft(StoredDraft(bundled.spec, tensors), folder)


if __name__ == "__main__":
    main()
