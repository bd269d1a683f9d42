"""The folder from which a run resumes. Each file in it appears whole or not at all."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dflash_plugin.distill.errors import DistillError

VERSION = 1
_TRAINING_FILES = ("training.json", "training.pt", "card.txt", "*.distill-partial")
_ANSWER_FILES = ("answers.json", "answers-*.safetensors")


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoint, self.card = folder / "training.pt", folder / "card.txt"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DistillError(
                    f"Another run is using {self.folder}. Wait, or stop it."
                ) from None
            yield
        finally:
            with contextlib.suppress(OSError):
                self.folder.rmdir()  # Only if it is empty.
            os.close(handle)

    def write(self, path: Path, save: Callable[[Path], object]) -> None:
        partial = path.with_name(f"{path.name}.distill-partial")
        save(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.rename(path)

    def answers(self, number: int) -> Path:
        return self.folder / f"answers-{number:06}.safetensors"

    def all_answers(self) -> list[Path]:
        return sorted(self.folder.glob(_ANSWER_FILES[1]))

    def claim(self, stage: str, settings: dict[str, Any]) -> None:
        """Refuses to mix what a stage has saved with other settings' work."""
        path, wanted = self.folder / f"{stage}.json", {"version": VERSION, **settings}
        saved = self.all_answers() if stage == "answers" else [*self.folder.glob("training.pt")]
        if not saved:
            self.write(path, lambda partial: partial.write_text(json.dumps(wanted, indent=2)))
            return
        fix = f"delete {self.folder if stage == 'answers' else self.checkpoint} to start again"
        try:
            earlier = json.loads(path.read_text())
        except (OSError, ValueError):
            raise DistillError(f"{path} is missing or damaged: {fix}.") from None
        for name, value in json.loads(json.dumps(wanted)).items():
            if earlier.get(name) != value:
                raise DistillError(
                    f"{self.folder} holds a run whose {name} was {earlier.get(name)!r}, not "
                    f"{value!r}. Repeat that run's command to resume it, or {fix}."
                )

    def clear(self, keeps_answers: bool) -> None:
        """The card goes last, as it marks a run that has only this left to do."""
        patterns = _TRAINING_FILES + _ANSWER_FILES * (not keeps_answers)
        found = [path for pattern in patterns for path in self.folder.glob(pattern)]
        for path in sorted(found, key=lambda path: path == self.card):
            path.unlink()
