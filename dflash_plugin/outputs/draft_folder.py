"""The folder that `convert` or `distill` writes. It appears whole or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from dflash_plugin.checkpoint.stored import StoredDraft, write_draft
from dflash_plugin.outputs.errors import OutputError
from dflash_plugin.outputs.ownership import RECORD, OwnFiles, check_holds_no_input, not_ours

_FIX = "choose another folder"


class DraftFolder:
    def __init__(self, path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
        check_holds_no_input(path, inputs, _FIX)
        self.path, self._overwrite = path.resolve(), overwrite
        # Its name is fixed, so that the next try can clear what a kill left.
        self._staging = self.path.parent / f".{self.path.name}.dflash-plugin-partial"

    def check(self) -> None:
        """Refuses what `write` would refuse, so that no work is done in vain."""
        if os.path.lexists(self.path):
            self._check_may_replace()
        self._check_staging()
        parent = next(path for path in self.path.parents if path.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise OutputError(f"{parent} is not a folder that you can write in: {_FIX}.")

    def write(self, draft: StoredDraft) -> None:
        with self._staged():
            new, old = self._staging / "new", self._staging / "old"
            new.mkdir()
            self._copy_mode(new, self.path)  # First, so that a private draft is never readable.
            write_draft(draft, new)
            files = OwnFiles(new, _FIX)
            for path in new.iterdir():
                files.add(path.name)
                self._copy_mode(path, self.path / path.name)
            files.save()
            self.check()  # Hours may have passed since the first time.
            if self.path.exists():
                self.path.rename(old)
            new.rename(self.path)

    def clear_leftovers(self) -> None:
        """Of a `write` that was killed."""
        with self._staged():
            pass

    @staticmethod
    def _copy_mode(new: Path, replaced: Path) -> None:
        if replaced.exists():
            with contextlib.suppress(PermissionError):  # We may not be in that group.
                os.chown(new, -1, replaced.stat().st_gid)
            shutil.copymode(replaced, new)

    def _check_may_replace(self) -> None:
        if not self.path.is_dir():
            raise OutputError(f"{self.path} is a file: {_FIX}.")
        if self.path.is_mount():
            raise OutputError(f"{self.path} is a mount point. Choose a folder inside it.")
        names = sorted(path.name for path in self.path.iterdir())
        if not names:
            return
        if RECORD not in names:
            raise not_ours(self.path, _FIX)
        files = OwnFiles(self.path, _FIX)
        files.load()
        names.remove(RECORD)
        for name in names:
            files.check(name)
        if not self._overwrite:
            raise OutputError(f"{self.path} exists. Choose another folder, or pass --overwrite.")

    def _check_staging(self) -> None:
        if self._staging.is_symlink() or self._staging.is_file():
            raise not_ours(self._staging, _FIX)

    @contextlib.contextmanager
    def _staged(self) -> Iterator[None]:
        self._check_staging()
        self._staging.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._staging, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OutputError(f"Another run is writing {self.path}. Wait for it.") from None
            try:
                self._empty_staging()
                yield
            finally:
                self._empty_staging()
                with contextlib.suppress(OSError):
                    self._staging.rmdir()  # Only if it is empty.
        finally:
            os.close(lock)

    def _empty_staging(self) -> None:
        """An earlier draft goes back to its place, unless another has taken that."""
        old = self._staging / "old"
        if old.exists() and not self.path.exists():
            old.rename(self.path)
        for name in ("new", "old"):
            shutil.rmtree(self._staging / name, ignore_errors=True)
