"""Reads a whole draft into memory, and writes one in the z-lab layout."""

import fcntl
import json
import os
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


def check_destination(folder: Path, overwrite: bool) -> None:
    if not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not overwrite:
        raise DraftError(f"{folder} exists. Choose another folder, or pass --overwrite.")
    kept = {".json", ".safetensors", ".pt", ".md"}
    is_draft = (folder / source.CONFIG).is_file() and all(
        p.suffix in kept for p in folder.iterdir()
    )
    if not is_draft:
        raise DraftError(f"{folder} holds more than a draft, so it is kept. Choose another folder.")


def staging_folder(folder: Path) -> Path:
    """Its name is fixed, so that the next try can clear what a kill left."""
    return folder.with_name(f".{folder.name}.partial")


def write_draft(draft: StoredDraft, folder: Path, overwrite: bool = False) -> None:
    """`folder` appears whole or not at all."""
    folder = folder.resolve()
    check_destination(folder, overwrite)
    work = staging_folder(folder)
    work.mkdir(parents=True, exist_ok=True)
    new, old, lock = work / "new", work / "old", os.open(work, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    try:
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        dtype = str(draft.tensors["norm.weight"].dtype).removeprefix("torch.")
        config = json.dumps({**draft.spec.to_config(), "dtype": dtype}, indent=2, sort_keys=True)
        tensors = {name: tensor.contiguous() for name, tensor in draft.tensors.items()}
        save_file(tensors, new / "model.safetensors", metadata={"format": "pt"})
        for name, content in {**draft.files, source.CONFIG: (config + "\n").encode()}.items():
            (new / name).write_bytes(content)
        shutil.copymode(new / source.CONFIG, new / "model.safetensors")  # It is made private.
        if overwrite and folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(work, ignore_errors=True)
        os.close(lock)
