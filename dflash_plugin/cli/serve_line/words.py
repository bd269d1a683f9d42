"""A `vllm serve` line as an operator gives it. Nothing here imports vLLM."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from dflash_plugin.cli.errors import UsageError

_VARIABLE = re.compile(r"[A-Za-z_]\w*=")
_SPECULATIVE = re.compile(
    r"(--speculative[-_]config|-sc)([.=].*)?|--spec[-_](method|model|tokens)(=.*)?", re.DOTALL
)


@dataclass(frozen=True)
class ServeLine:
    variables: dict[str, str]
    words: list[str]  # After `vllm serve`.

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*variables, shlex.join(["vllm", "serve", *self.words])])

    def with_speculative(self, settings: dict[str, Any]) -> "ServeLine":
        """A flag wins over a YAML file's key, so only the line's own are taken out."""
        kept, words = [], iter(self.words)
        for word in words:
            if not _SPECULATIVE.fullmatch(word):
                kept.append(word)
            elif "=" not in word:
                next(words, None)
        return replace(self, words=[*kept, "--speculative-config", json.dumps(settings)])


def _find_command(words: Sequence[str]) -> int | None:
    pairs = enumerate(pairwise(words))
    return next((i for i, (a, b) in pairs if Path(a).name == "vllm" and b == "serve"), None)


def as_one_argument(words: Sequence[str]) -> list[str]:
    """Joins an unquoted line, or argparse would take its flags for ours."""
    if (start := _find_command(words)) is None:
        return list(words)
    while start and _VARIABLE.match(words[start - 1]):
        start -= 1
    return [*words[:start], shlex.join(words[start:])]


def read_line(text: str) -> ServeLine | None:
    """None for a model's name. Of what comes before `vllm serve`, only variables count."""
    if text.lower().endswith((".yaml", ".yml")) and "vllm serve" not in text:
        return ServeLine({}, ["--config", text])
    if len(text.split()) == 1 or os.path.exists(text):
        return None
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", text))
    except ValueError as error:
        raise UsageError(f"Cannot read the line {text!r}: {error}. Check its quotes.") from None
    if (start := _find_command(words)) is None:
        if not any(word.startswith("--") for word in words):
            return None
        raise UsageError(
            f"{text!r} has no `vllm serve`. Give that, and then the model and its flags. In "
            "`docker run`, they follow the image's name."
        )
    variables = dict(word.split("=", 1) for word in words[:start] if _VARIABLE.match(word))
    return ServeLine(variables, words[start + 2 :])


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
