"""A deployment as a command's flags describe it, before any server has read them."""

import json
from dataclasses import dataclass, field
from typing import Any

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.target import has_own_code
from dflash_plugin.options.presets import SampleMethods, reason_for_builtin
from dflash_plugin.options.wrapped import usual_name


@dataclass(frozen=True)
class ServeArgs:
    target: str
    speculative: dict[str, Any] = field(default_factory=dict)  # Its `--speculative-config`.
    tp_size: int = 1
    dp_size: int = 1
    pp_size: int = 1
    dtype: str | None = None  # None for the target's.
    cache_dtype: str | None = None
    uses_replayssm: bool = False

    @property
    def model_words(self) -> list[str] | None:
        """How a command names the target. None for a config that is in no model's folder."""
        trust = ["--trust-remote-code"] if has_own_code(self.target) else []
        if (path := source.local_path(self.target)) is None:
            return [self.target, *trust]
        if path.is_file() and path.name != source.CONFIG:
            return None
        return [str((path.parent if path.is_file() else path).absolute()), *trust]

    def serve_words(self) -> list[str] | None:
        """What follows `vllm serve`."""
        if (words := self.model_words) is None:
            return None
        flags = {
            "--tensor-parallel-size": self.tp_size,
            "--data-parallel-size": self.dp_size,
            "--pipeline-parallel-size": self.pp_size,
            "--dtype": self.dtype,
            "--kv-cache-dtype": self.cache_dtype,
        }
        words += [
            word for flag, x in flags.items() if x not in (None, 1) for word in (flag, str(x))
        ]
        if settings := {key: x for key, x in self.speculative.items() if x is not None}:
            words += ["--speculative-config", json.dumps({"method": self.method} | settings)]
        return words

    @property
    def method(self) -> str:
        return usual_name(self.speculative.get("method") or "dflash")

    @property
    def has_key(self) -> bool:
        return self.speculative.get("speculator_options") is not None

    @property
    def sample_methods(self) -> SampleMethods:
        return SampleMethods.of(self.speculative)

    @property
    def draft(self) -> str | None:
        return self.speculative.get("model")

    @property
    def depth(self) -> int | None:
        depth = self.speculative.get("num_speculative_tokens")
        return None if depth is None else int(depth)

    @property
    def fallback_reason(self) -> str | None:
        """Of those that a `--speculative-config` can give."""
        return reason_for_builtin(self.speculative)
