"""Whether we wrote a file, and so may replace it."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dflash_plugin.outputs.errors import OutputError

RECORD = ".dflash-plugin.json"
_VERSION = 1
_MAX_JSON_BYTES = 1 << 20


def is_plain_file(path: Path) -> bool:
    """We write no links, so a link is the user's, whatever it points to."""
    return path.is_file() and not path.is_symlink()


def read_object(path: Path) -> dict[str, Any]:
    """Empty unless `path` is a small plain file with a JSON object."""
    if not is_plain_file(path) or path.stat().st_size > _MAX_JSON_BYTES:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def not_ours(path: Path, fix: str) -> OutputError:
    return OutputError(
        f"{path} is not as dflash-plugin wrote it: it is someone else's, or was changed. "
        f"It is kept. Move it away, or {fix}."
    )


def check_holds_no_input(output: Path, inputs: Iterable[Path], fix: str) -> None:
    """Refuses an output that is an input, holds one, or holds what an input folder links to."""
    replaced = output.resolve()
    for given in inputs:
        files = [path for path in given.iterdir() if path.is_file()] if given.is_dir() else []
        for path in (given, *files):
            if path.resolve().is_relative_to(replaced):
                raise OutputError(
                    f"Writing {output} would replace {path}, which this command reads: {fix}."
                )


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.dflash-plugin-{secrets.token_hex(8)}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class OwnFiles:
    """The files that we wrote in a folder, known by their checksums. `fix` ends each refusal."""

    def __init__(self, folder: Path, fix: str) -> None:
        self._folder, self._fix = folder, fix
        self._checksums: dict[str, str] = {}

    def load(self) -> None:
        """Takes over the files that `save` recorded, if it did."""
        path = self._folder / RECORD
        if not os.path.lexists(path):
            return
        record = read_object(path)
        if record.get("version") != _VERSION or not isinstance(record.get("sha256"), dict):
            raise not_ours(path, self._fix)
        self._checksums = record["sha256"]

    def save(self) -> None:
        record = {"version": _VERSION, "sha256": self._checksums}
        _write_whole(self._folder / RECORD, json.dumps(record, indent=2, sort_keys=True).encode())

    def add(self, name: str) -> None:
        self._checksums[name] = _checksum(self._folder / name)

    def check(self, name: str) -> None:
        """Refuses unless the name is free, or its file is as we left it."""
        path = self._folder / name
        if not os.path.lexists(path):
            return
        is_known = name in self._checksums and is_plain_file(path)
        if not is_known or _checksum(path) != self._checksums[name]:
            raise not_ours(path, self._fix)

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""
        self.check(name)
        _write_whole(self._folder / name, content)
        self._checksums[name] = hashlib.sha256(content).hexdigest()
