"""The folder from which a run resumes. Each file in it appears whole or not at all."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dflash_plugin.distill import work_files
from dflash_plugin.distill.errors import DistillError
from dflash_plugin.distill.work_files import ANSWERS, ANSWERS_CLAIM, PARTIAL, TRAINING_CLAIM
from dflash_plugin.outputs.errors import OutputError
from dflash_plugin.outputs.ownership import not_ours, read_object

_FIX = "choose another --work-dir"
_PLACES = ("target", "--init")  # They may change, where checksums show what lies there.


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoint = folder / work_files.CHECKPOINT
        self.card = folder / work_files.CARD

    def check_apart_from(self, inputs: Iterable[Path]) -> None:
        """In a model's or a data set's folder, our files would be read as part of it."""
        folder = self.folder.resolve()
        for given in inputs:
            path = given.resolve()
            if path == folder or (path.parent == folder and work_files.is_reserved(path.name)):
                raise OutputError(
                    f"Working in {self.folder} would change {given}, which this command reads: "
                    f"{_FIX}."
                )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            raise not_ours(self.folder, _FIX)
        is_the_users = self.folder.exists() and not self._reserved()
        self.folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(handle)
            raise DistillError(f"Another run is using {self.folder}. Wait, or stop it.") from None
        try:
            for path in self._reserved():
                self._check_ours(path)
            yield
        finally:
            if not is_the_users:
                with contextlib.suppress(OSError):
                    self.folder.rmdir()  # Only if it is empty.
            os.close(handle)

    def write(self, path: Path, save: Callable[[Path], object]) -> None:
        partial = path.with_name(path.name + PARTIAL)
        self._check_ours(partial)
        save(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        self._check_ours(path)
        partial.rename(path)

    def answers(self, number: int) -> Path:
        return self.folder / f"answers-{number:06}.safetensors"

    def all_answers(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if ANSWERS.fullmatch(path.name))

    def has_unchecked_answers(self) -> bool:
        """Whether they were saved with no checksum of the target that gave them."""
        claim = read_object(self.folder / ANSWERS_CLAIM)
        return bool(self.all_answers()) and "checksums" not in claim

    def claim_answers(self, settings: dict[str, Any], checksums: dict[str, str]) -> None:
        """Refuses to mix saved answers with those to other settings or inputs."""
        has_work = bool(self.all_answers()) or self.checkpoint.exists()
        self._claim(ANSWERS_CLAIM, has_work, settings, checksums, _FIX)

    def claim_training(self, settings: dict[str, Any], checksums: dict[str, str]) -> None:
        """Refuses to resume a checkpoint with other settings or inputs."""
        fix = f"delete {self.checkpoint} to train again"
        self._claim(TRAINING_CLAIM, self.checkpoint.exists(), settings, checksums, fix)

    def clear(self, keeps_answers: bool) -> None:
        """The card goes last, as it marks a run that has only this left to do."""
        for path in sorted(self._reserved(), key=lambda path: path == self.card):
            is_answers = path.name == ANSWERS_CLAIM or ANSWERS.fullmatch(path.name)
            if not (keeps_answers and is_answers) and work_files.is_ours(path):
                path.unlink()

    def _reserved(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if work_files.is_reserved(path.name))

    def _check_ours(self, path: Path) -> None:
        if os.path.lexists(path) and not work_files.is_ours(path):
            raise not_ours(path, _FIX)

    def _claim(
        self,
        name: str,
        has_work: bool,
        settings: dict[str, Any],
        checksums: dict[str, str],
        fix: str,
    ) -> None:
        """A checksum that the earlier run did not save is taken as it is now."""
        path = self.folder / name
        claim = json.loads(json.dumps({"version": work_files.VERSION, **settings}))
        earlier = read_object(path)
        if has_work:
            if not earlier:
                raise DistillError(f"{path} is missing, so this work cannot be resumed: {fix}.")
            if difference := _difference(earlier, claim, checksums):
                raise DistillError(f"{self.folder} holds a run {difference}, or {fix}.")
            checksums = earlier.get("checksums", {}) | checksums
        if checksums:
            claim["checksums"] = checksums
        if claim != earlier:
            self.write(path, lambda partial: partial.write_text(json.dumps(claim, indent=2)))


def _difference(
    earlier: dict[str, Any], settings: dict[str, Any], checksums: dict[str, str]
) -> str | None:
    saved = earlier.get("checksums", {})
    for what, checksum in checksums.items():
        if saved.get(what, checksum) != checksum:
            return f"from before a change to {what}. Go back to what that run used to resume it"
    for name, value in settings.items():
        was = earlier.get(name)
        has_moved = name in _PLACES and saved and value is not None
        if was == value or has_moved:
            continue
        if name == "prompts":
            return f"on other prompts ({was}; now {value}). Give it the same --dataset-path"
        return f"whose {name} was {was!r}, not {value!r}. Repeat that run's command to resume it"
    return None
