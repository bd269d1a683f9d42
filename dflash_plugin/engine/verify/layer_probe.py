"""Compares each layer's tree kernel with vLLM's own code, on the same inputs.

Comparing only the model's output would not do. Where activations are quantized, the least
difference rounds some of them to their next value, and that grows from layer to layer.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

Rows = Sequence[torch.Tensor]  # A view for each row of the step.

# Relative errors. docs/development.md has what rounding and real faults give.
_OUTPUT_LIMITS = {torch.float32: 0.005, torch.float16: 0.01, torch.bfloat16: 0.04}
_INPUT_LIMITS = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.08}
_FP8_LIMIT = 0.06  # A backend may round attention's weights to fp8, which moves each by about 3%.


def output_limit(dtype: torch.dtype, cache_dtype: str = "auto") -> float:
    return max(_OUTPUT_LIMITS[dtype], _FP8_LIMIT if is_quantized_kv_cache(cache_dtype) else 0)


def input_limit(dtype: torch.dtype, cache_dtype: str) -> float:
    return max(_INPUT_LIMITS[dtype], output_limit(dtype, cache_dtype))


class _Record(NamedTuple):
    inputs: list[Rows]
    output: Rows


def relative_errors(found: Rows, wanted: Rows) -> torch.Tensor:
    ours, theirs = (torch.stack([row.float().flatten() for row in x]) for x in (found, wanted))
    return (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-20)


class LayerProbe:
    """One step is recorded as trees. Its accepted rows then run again, as a prompt."""

    def __init__(self, num_rows: int) -> None:
        self.num_rows = num_rows
        self.output_errors: dict[str, torch.Tensor] = {}  # By layer, for each accepted row.
        self.input_errors: dict[str, torch.Tensor] = {}  # Of what the layer would have been given.
        self._records: dict[str, _Record] = {}
        self._accepted: list[int] | None = None

    def start_comparing(self, accepted: list[int]) -> None:
        self._accepted = accepted
        self.num_rows = len(accepted)

    def find_skipped_layer(self) -> str | None:
        return next((name for name in self._records if name not in self.output_errors), None)

    def run(
        self,
        name: str,
        inputs: Sequence[torch.Tensor],
        cache_entries: Rows,
        attend: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        """`attend` reads `inputs`, whose first is the query, and the rows' `cache_entries`."""
        given: list[Rows] = [tensor[: self.num_rows].unbind() for tensor in inputs]
        given += [cache_entries] if cache_entries else []
        if self._accepted is None:
            copies: list[Rows] = [[row.clone() for row in rows] for rows in given]
            output = attend()
            self._records[name] = _Record(copies, output[: self.num_rows].clone().unbind())
            return output

        record = self._records[name]
        recorded = [[rows[row] for row in self._accepted] for rows in record.inputs]
        self.input_errors[name] = relative_errors(recorded[0], given[0])
        for rows, values in zip(given, recorded, strict=True):
            for row, value in zip(rows, values, strict=True):
                row.copy_(value)
        output, as_trees = attend(), [record.output[row] for row in self._accepted]
        self.output_errors[name] = relative_errors(as_trees, output[: self.num_rows].unbind())
        return output
