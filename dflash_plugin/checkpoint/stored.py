"""Reads a whole draft into memory, and writes one in the z-lab layout."""

import json
import pickle
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.tensors import canonical_name, check_folder


@dataclass
class StoredDraft:
    spec: DraftSpec
    tensors: Mapping[str, torch.Tensor]
    files: dict[str, bytes] = field(default_factory=dict)  # Others in its folder, by name.
    mask_embedding: torch.Tensor | None = None  # What one of those holds.


def read_mask_embedding(path: Path, spec: DraftSpec) -> torch.Tensor:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
        raise DraftError(
            f"{path} is damaged, or holds more than tensors. Fetch it again."
        ) from None
    if isinstance(content, dict):
        if (mask_id := content.get("mask_token_id", spec.mask_id)) != spec.mask_id:
            raise DraftError(
                f"{path}: mask_token_id is {mask_id} and the config's is {spec.mask_id}. "
                "Use the files of one checkpoint."
            )
        content = content.get("embedding")
    if not isinstance(content, torch.Tensor) or content.numel() != spec.hidden_size:
        raise DraftError(f"{path}: embedding must be a tensor of {spec.hidden_size} values.")
    return content.flatten()


def read_safetensors(model: str, revision: str | None = None) -> StoredDraft:
    spec, folder = read_draft(model, revision), source.find_folder(model, revision)
    if not (files := source.weight_files(folder)):
        raise DraftError(f"{folder} has no .safetensors file. Fetch the draft again.")
    check_folder(spec, folder)
    stored = {name: tensor for path in files for name, tensor in load_file(path).items()}
    tensors = {name: tensor for key, tensor in stored.items() if (name := canonical_name(key))}
    extras = (folder / name for name in (source.MASK_EMBEDDING, "hf_quant_config.json"))
    others = {path.name: path.read_bytes() for path in extras if path.exists()}
    mask = folder / source.MASK_EMBEDDING
    embedding = read_mask_embedding(mask, spec) if mask.exists() else None
    return StoredDraft(spec, tensors, others, embedding)


def write_draft(draft: StoredDraft, folder: Path) -> None:
    """Into a folder that does not exist yet."""
    folder.mkdir(parents=True)
    dtype = str(draft.tensors["norm.weight"].dtype).removeprefix("torch.")
    config = json.dumps({**draft.spec.to_config(), "dtype": dtype}, indent=2, sort_keys=True)
    tensors = {name: tensor.contiguous() for name, tensor in draft.tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name, content in {**draft.files, source.CONFIG: (config + "\n").encode()}.items():
        (folder / name).write_bytes(content)
    shutil.copymode(folder / source.CONFIG, folder / "model.safetensors")  # It is made private.
