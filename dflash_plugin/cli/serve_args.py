"""A deployment as a command's flags describe it, before any server has read them."""

from dataclasses import dataclass, field
from typing import Any

from dflash_plugin.options.presets import needs_vllm_sampler, reason_for_builtin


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

    @property
    def uses_vllm_sampler(self) -> bool:
        return needs_vllm_sampler(
            draft_sample_method=self.speculative.get("draft_sample_method", "greedy"),
            rejection_sample_method=self.speculative.get("rejection_sample_method", "standard"),
        )
