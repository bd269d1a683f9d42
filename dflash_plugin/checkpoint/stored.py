"""Reads a whole draft into memory, and writes one in the z-lab layout."""

import json
import pickle
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.parse import read_parsed
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.tensors import canonical_name, check_folder


@dataclass
class StoredDraft:
    spec: DraftSpec
    tensors: Mapping[str, torch.Tensor]
    files: dict[str, bytes] = field(default_factory=dict)  # Others in its folder, by name.
    mask_embedding: torch.Tensor | None = None  # What one of those holds.
    unread: dict[str, Any] = field(default_factory=dict)  # Config keys to keep, by dotted name.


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
    parsed, folder = read_parsed(model, revision), source.find_folder(model, revision)
    spec = parsed.spec
    if not (files := source.weight_files(folder)):
        raise DraftError(f"{folder} has no .safetensors file. Fetch the draft again.")
    check_folder(spec, folder)
    stored = {name: tensor for path in files for name, tensor in load_file(path).items()}
    tensors = {name: tensor for key, tensor in stored.items() if (name := canonical_name(key))}
    extras = (folder / name for name in (source.MASK_EMBEDDING, "hf_quant_config.json"))
    others = {path.name: path.read_bytes() for path in extras if path.exists()}
    mask = folder / source.MASK_EMBEDDING
    embedding = read_mask_embedding(mask, spec) if mask.exists() else None
    return StoredDraft(spec, tensors, others, embedding, parsed.unread)


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # It does not raise OSError for a full disk.
        raise OSError(f"Cannot write {path}: {error}") from None


def _config_of(draft: StoredDraft) -> dict[str, Any]:
    config = draft.spec.to_config()
    config["dtype"] = str(draft.tensors["norm.weight"].dtype).removeprefix("torch.")
    for name, value in draft.unread.items():
        section, _, key = name.partition(".")
        if section in ("dflash_config", "eagle_config", "rope_parameters"):
            config.setdefault(section, {}).setdefault(key, value)
        else:
            config.setdefault(name, value)
    return config


def write_draft(draft: StoredDraft, folder: Path) -> None:
    """Into a folder that is empty, or does not exist yet."""
    folder.mkdir(parents=True, exist_ok=True)
    config = json.dumps(_config_of(draft), indent=2, sort_keys=True)
    tensors = {name: tensor.contiguous() for name, tensor in draft.tensors.items()}
    save_tensors(tensors, folder / "model.safetensors")
    for name, content in {**draft.files, source.CONFIG: (config + "\n").encode()}.items():
        (folder / name).write_bytes(content)
    shutil.copymode(folder / source.CONFIG, folder / "model.safetensors")  # It is made private.
