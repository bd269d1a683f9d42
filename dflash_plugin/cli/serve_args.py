"""A deployment as a command's flags describe it, before any server has read them."""

from dataclasses import dataclass, field
from typing import Any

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
