"""Checksums that tell whether a run's inputs have changed. Paths and times do not enter them."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from dflash_plugin.checkpoint import source
from dflash_plugin.distill.chat import Chat

_PIECE_BYTES = 16 << 10
_PIECES = 8192  # For a whole model, but at least one for each tensor.
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_SAVED_BY = ("transformers_version", "_name_or_path")
_SAMPLE_TEXT = "The 1,234.5 naïve tokenizers didn't\n\n  split x_y(z) 中文 alike!"


class _Span(NamedTuple):
    """The bytes of a tensor, or of a whole file in another format."""

    name: str
    start: int
    size: int


def of_tokenizer(chat: Chat) -> dict[str, str]:
    tokenizer = chat.tokenizer
    words = [tokenizer.get_vocab(), tokenizer.encode(_SAMPLE_TEXT), sorted(chat.stops)]
    return {
        "the target's tokenizer": _of_json(words),
        "the target's chat template": _of_json(tokenizer.chat_template),
    }


def of_target(folder: Path) -> dict[str, str]:
    generation = _read_config(folder / "generation_config.json")
    return {
        "the target's weights": of_weights(_loaded_files(folder)),
        "the target's config": _of_json(_read_config(folder / source.CONFIG)),
        "the target's stop tokens": _of_json(generation.get("eos_token_id")),
    }


def of_initial_draft(folder: Path) -> dict[str, str]:
    files = [*source.weight_files(folder), *folder.glob(source.MASK_EMBEDDING)]
    draft = [of_weights(files), _read_config(folder / source.CONFIG)]
    return {"the --init draft": _of_json(draft)}


def of_weights(files: list[Path]) -> str:
    """Reads evenly spaced pieces of every tensor. How they are sharded does not matter."""
    spans = {path: _spans(path) for path in files}
    pieces = max(_PIECES // max(sum(map(len, spans.values())), 1), 1)
    checksums = []
    for path in files:
        with path.open("rb", buffering=0) as file:
            for span in spans[path]:
                checksums.append((span.name, span.size, _of_span(file.fileno(), span, pieces)))
    return _of_json(sorted(checksums))


def _of_span(descriptor: int, span: _Span, most_pieces: int) -> str:
    digest = hashlib.sha256()
    pieces = min(math.ceil(span.size / _PIECE_BYTES), most_pieces)
    length = min(_PIECE_BYTES, span.size)
    for piece in range(pieces):
        offset = (span.size - length) * piece // max(pieces - 1, 1)
        digest.update(os.pread(descriptor, length, span.start + offset))
    return digest.hexdigest()


def _spans(path: Path) -> list[_Span]:
    """The safetensors package does not tell where a tensor lies."""
    whole = [_Span(path.name, 0, path.stat().st_size)]
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if path.suffix != ".safetensors" or length > _MAX_HEADER_BYTES:
            return whole
        header = file.read(length)
    try:
        spans = []
        for name, tensor in json.loads(header).items():
            if name != "__metadata__":
                start, end = tensor["data_offsets"]
                spans.append(_Span(name, 8 + length + start, end - start))
        return spans
    except (ValueError, KeyError, TypeError, AttributeError):  # The loader will name the damage.
        return whole


def _loaded_files(folder: Path) -> list[Path]:
    """The weights that transformers prefers, and any adapter that it adds to them."""
    if (folder / "model.safetensors").exists():
        files = [folder / "model.safetensors"]
    else:
        files = source.weight_files(folder) or sorted(folder.glob("pytorch_model*.bin"))
    return [path for path in (*files, *folder.glob("adapter_model.*")) if path.is_file()]


def _read_config(path: Path) -> dict[str, Any]:
    config = source.read_json(path) if path.exists() else {}
    return {key: value for key, value in config.items() if key not in _SAVED_BY}


def _of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
