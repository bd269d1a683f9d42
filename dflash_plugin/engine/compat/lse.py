"""Gets the log-sum-exp from an attention backend's own kernel, which vLLM does not pass on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from dflash_plugin.engine.compat.patch import Patch

if TYPE_CHECKING:
    from torch import Tensor

_CAUSE = "A tree's nodes are merged into the kernel's result by its log-sum-exp"
_UNTIL = "an attention backend's `forward` can return the log-sum-exp"
_FLASH_ATTENTION = Patch(
    "vllm.v1.attention.backends.flash_attn.FA4DenseAttentionKernel.kernel", _CAUSE, _UNTIL
)
_TRTLLM_DECODE = Patch(
    "vllm.v1.attention.backends.flashinfer.trtllm_batch_decode_with_kv_cache", _CAUSE, _UNTIL
)
_FLASHINFER_DECODE = Patch("flashinfer.BatchDecodeWithPagedKVCacheWrapper.run", _CAUSE, _UNTIL)


class LogSumExp(NamedTuple):
    """Remove this when a backend's `forward` can return it."""

    values: Tensor  # [tokens, heads], for the batch's first tokens. It counts any sink.
    base: float


# Where a kernel puts its log-sum-exp. With None, it runs as vLLM calls it.
wanted_lse: ContextVar[list[LogSumExp] | None] = ContextVar("wanted_lse", default=None)


@contextmanager
def collect_lse() -> Iterator[list[LogSumExp]]:
    """The list stays empty after a kernel that has none, such as XQA or Triton's."""
    found: list[LogSumExp] = []
    token = wanted_lse.set(found)
    try:
        yield found
    finally:
        wanted_lse.reset(token)


def _run_flash_attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (found := wanted_lse.get()) is None:
        return original(*args, **kwargs)
    out, lse = original(*args, **kwargs | {"return_softmax_lse": True})
    found.append(LogSumExp(lse.T, math.e))
    return out


def _run_flashinfer(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (found := wanted_lse.get()) is None:
        return original(*args, **kwargs)
    out, lse = original(*args, **kwargs | {"return_lse": True})
    found.append(LogSumExp(lse, 2.0))
    return out


@cache
def patch_backend_for_lse(backend_name: str) -> None:
    if backend_name == "FLASH_ATTN":
        _FLASH_ATTENTION.wrap(_run_flash_attention)  # Versions 2 and 3 go through it too.
    elif backend_name == "FLASHINFER":
        _TRTLLM_DECODE.wrap(_run_flashinfer)
        _FLASHINFER_DECODE.wrap(_run_flashinfer)
