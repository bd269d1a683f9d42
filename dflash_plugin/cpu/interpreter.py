"""Spares Triton's interpreter work that changes no result, and takes half of its time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from triton.runtime import interpreter


def _skip_overflow_checks() -> None:
    """It repeats each integer operation in 64 bits, for an assertion that it then ignores."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _remember_numpy_types() -> None:
    numpy_type = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: numpy_type(
        interpreter.tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar
    )


def _patch_once_for_each_launch() -> None:
    """It patches all of `triton.language` again whenever a kernel calls a helper."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules: set[str] = set()

    def patch_if_new(function: Callable) -> object:
        if function.__module__ in patched_modules:
            return None  # Only a launch uses the result.
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor: interpreter.GridExecutor, *args: Any, **kwargs: Any) -> None:
        patched_modules.clear()
        launch(executor, *args, **kwargs)

    interpreter._patch_lang = patch_if_new
    interpreter.GridExecutor.__call__ = launch_afresh


@cache
def speed_up() -> None:
    _skip_overflow_checks()
    _remember_numpy_types()
    _patch_once_for_each_launch()
