"""Keys, values and queries in e4m3, as an fp8 KV cache holds them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

FP8 = torch.float8_e4m3fn
FIRST_ARCHITECTURE = 89  # Earlier GPUs have no instruction that converts it.


class Scales(NamedTuple):
    """What turns stored numbers into real ones. Each is [KV heads] in float32, with any stride."""

    query: torch.Tensor  # It applies only to a query in fp8.
    key: torch.Tensor
    value: torch.Tensor


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Triton refuses a pointer to fp8 on a GPU that cannot convert it."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


def scale_arguments(scales: Scales | None) -> dict[str, torch.Tensor | int | None]:
    """For a kernel that has a parameter for each of the scales, and for its stride."""
    arguments: dict[str, torch.Tensor | int | None] = {}
    for name, scale in zip(Scales._fields, scales or (None, None, None), strict=True):
        arguments[f"{name}_scales"] = scale
        arguments[f"{name}_scales_stride"] = 0 if scale is None else scale.stride(0)
    return arguments


def dequantize(stored: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    """[tokens, heads, size] in float32. Neighbouring heads share a scale if there are fewer."""
    if scale is None or stored.dtype != FP8:
        return stored.float()
    return stored.float() * scale.repeat_interleave(stored.shape[1] // len(scale))[:, None]


@triton.jit
def widen(stored, dtype: tl.constexpr, HAS_FP8: tl.constexpr):
    """Bytes become numbers of `dtype`, unscaled. Anything else stays as it is."""
    if stored.dtype == tl.uint8:
        if HAS_FP8:
            stored = stored.to(tl.float8e4nv, bitcast=True).to(dtype)
        else:  # The same bits in a float16, whose exponent's bias is greater by 8.
            bits = stored.to(tl.uint16)
            bits = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
            stored = (bits.to(tl.float16, bitcast=True).to(tl.float32) * 256).to(dtype)
    return stored
