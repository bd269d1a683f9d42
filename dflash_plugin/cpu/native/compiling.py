"""Compiles a kernel through numba's cache on disk, which may be damaged or not writable."""

import hashlib
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba

logger = logging.getLogger("vllm.dflash_plugin")


@cache
def _digest(module: str) -> bytes:
    """Of a module's source, and of that of our modules that it takes names from.

    numba notices a change to a kernel's own file, but not to the helpers that it calls.
    """
    text = Path(sys.modules[module].__file__ or "").read_text()
    imported = sorted(set(re.findall(r"^from (dflash_\S+) import", text, re.MULTILINE)))
    return hashlib.sha256(text.encode() + b"".join(map(_digest, imported))).digest()


def _cache_root() -> Path:
    base = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(base)) / "dflash-plugin" / "kernels"


def _compile_in(folder: Path, compile_: Callable[..., Any], function: Callable[..., None]) -> Any:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()  # Or numba would choose another folder in silence.
    users_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        return compile_(cache=True)(function)
    finally:
        numba.config.CACHE_DIR = users_folder


@cache
def _warn_of_no_cache(root: Path, cause: str) -> None:
    logger.warning(
        "dflash-plugin cannot write its kernel cache in %s (%s), so every start compiles the "
        "kernels again, which takes a minute or two. Set NUMBA_CACHE_DIR to a writable folder.",
        root,
        cause,
    )


def compile_kernel(
    compiler: Callable[..., Any], function: Callable[..., None], signature: Any
) -> Any:
    """`compiler` is `numba.cfunc` or `numba.njit`."""
    compile_ = partial(compiler, signature, error_model="numpy")
    digest = hashlib.sha256(_digest(function.__module__) + str(signature).encode()).hexdigest()
    folder = _cache_root() / digest[:16] / function.__name__
    try:
        return _compile_in(folder, compile_, function)
    except Exception:  # A damaged pickle can raise anything. A fault of ours is raised again below.
        shutil.rmtree(folder, ignore_errors=True)
    try:
        return _compile_in(folder, compile_, function)
    except OSError as error:
        _warn_of_no_cache(_cache_root(), error.strerror)
        return compile_(cache=False)(function)
