"""Keys, values and queries in e4m3, as an fp8 KV cache holds them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

FP8 = torch.float8_e4m3fn
_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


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
def widen(stored, dtype: tl.constexpr, SM: tl.constexpr):
    """As `dtype`, unscaled. Bytes are read as e4m3. `SM` is the GPU's architecture."""
    if stored.dtype == tl.uint8:
        if SM >= 89:  # Earlier GPUs have no instruction for this.
            half, factor = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16), 1
        else:  # The same bits in a float16, whose exponent's bias is greater by 8.
            bits = stored.to(tl.uint16)
            bits = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
            half, factor = bits.to(tl.float16, bitcast=True), 256
        # Straight to bfloat16, each number would take an instruction of its own.
        widened = (half.to(tl.float32) * factor).to(dtype)
        if _IS_COMPILED and dtype != tl.float32 and (SM < 90 or SM >= 120):
            # These multiply from registers, where each warp would convert every byte for itself.
            # Triton cannot move the conversion past this plain copy.
            widened = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=r,r", [widened], dtype=widened.dtype, is_pure=False, pack=2
            )
    else:
        widened = stored.to(dtype)
    return widened
