"""Finds a checkpoint's files, in a folder or on the hub. Nothing here runs a checkpoint's code."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from dflash_plugin.checkpoint.errors import DraftError

CONFIG = "config.json"
MASK_EMBEDDING = "mask_embedding.pt"
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_MAX_JSON_BYTES = 64 << 20


def local_path(model: str) -> Path | None:
    """`model` as an existing path, or None if it names a hub repository."""
    path = Path(model).expanduser()
    try:
        if model and path.exists():
            return path
    except OSError as error:
        raise DraftError(f"Cannot read {model!r}: {error.strerror}.") from None
    if _HUB_ID.fullmatch(model) and path.suffix not in (".json", ".gguf"):
        return None
    raise DraftError(f"{model!r} does not exist. Give a model's folder, or its id on the hub.")


def is_gguf(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".gguf"


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise DraftError(f"{path} is too large to be a config. Give the model's folder.")
        return json.loads(path.read_bytes())  # From bytes, it takes any UTF encoding and a BOM.
    except OSError as error:
        raise DraftError(f"Cannot read {path}: {error.strerror}.") from None
    except DraftError:
        raise
    except (ValueError, RecursionError) as error:
        raise DraftError(f"{path} is not valid JSON: {error}. Fix it or fetch it again.") from None


def _from_hub(model: str, revision: str | None, patterns: list[str] | None) -> Path:
    import huggingface_hub

    try:
        if patterns is None:
            return Path(huggingface_hub.hf_hub_download(model, CONFIG, revision=revision))
        return Path(
            huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns)
        )
    except Exception as error:  # The hub's and its HTTP client's errors share no base class.
        wanted = repr(model) + (f" at revision {revision!r}" if revision else "")
        reason = str(error).strip().partition("\n")[0]
        raise DraftError(
            f"{wanted} is not a folder, and the hub did not serve it ({reason}). "
            "Check the name, your login and the network."
        ) from None


def find_config(model: str, revision: str | None = None) -> Path:
    """The config of a folder, a hub id, or a path to the config itself."""
    path = local_path(model)
    if path is None:
        return _from_hub(model, revision, None)
    if path.is_dir() and not (path / CONFIG).exists():
        path = next(filter(is_gguf, sorted(path.iterdir())), path)
    if is_gguf(path):
        folder = str(path.with_suffix("")) + "-safetensors"
        command = shlex.join(["dflash-plugin", "convert", "--", str(path), folder])
        raise DraftError(f"{path} is a GGUF file. Convert it, then use the new folder: {command}")
    return path / CONFIG if path.is_dir() else path


def find_subfolder(model: str, name: str) -> str | None:
    """The checkpoint in a folder of `model`, if it has one. From the hub comes only its config."""
    if local_path(model) is None:
        from huggingface_hub import errors, hf_hub_download

        find_config(model)  # It names the cause, if the hub does not serve the model at all.
        try:
            return hf_hub_download(model, CONFIG, subfolder=name)
        except (errors.EntryNotFoundError, errors.HfHubHTTPError):
            return None
    folder = find_config(model).parent / name
    return str(folder) if (folder / CONFIG).is_file() else None


def find_folder(model: str, revision: str | None = None) -> Path:
    """The folder with a draft's weights, downloaded if need be."""
    if local_path(model) is None:
        return _from_hub(model, revision, ["*.json", "*.safetensors", MASK_EMBEDDING])
    return find_config(model).parent


def has_weights(folder: Path) -> bool:
    """In any of the forms that vLLM loads."""
    paths = (path for path in folder.iterdir() if path.name != MASK_EMBEDDING)
    return any(path.suffix in (".safetensors", ".bin", ".pt") for path in paths)


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return sorted(folder.glob("*.safetensors"))
    content = read_json(index)
    names = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise DraftError(f"{index}: weight_map must map tensors to files. Fetch the draft again.")
    return [folder / name for name in sorted(set(names.values()))]
