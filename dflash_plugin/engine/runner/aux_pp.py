"""Passes taps down a pipeline, for the decoders that take them but drop them between stages.

Such a decoder returns its taps only on the last stage. So an earlier one runs as if it were the
last, with a sum in place of the final norm. Its own code then takes and gathers each tap, just as
on one stage, and vLLM's runner carries them as it does for any other model.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from typing_extensions import override
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.sequence import IntermediateTensors

from dflash_plugin.engine.compat.models import pose_as_last_stage, replace_decoder_class

_DECODERS = ("DeepseekV2Model", "Qwen3MoeModel", "Qwen3NextModel", "Qwen3_5Model")


class _Sum(PPMissingLayer):
    """It is still a missing layer to whatever loads weights."""

    @override
    def forward(
        self, hidden_states: torch.Tensor, residual: torch.Tensor
    ) -> tuple[torch.Tensor, None]:
        return hidden_states + residual, None


def _relaying(stock: type) -> type:
    bases = (stock,) if issubclass(stock, EagleModelMixin) else (stock, EagleModelMixin)

    class Relaying(*bases):  # type: ignore[misc]
        supports_aux_hidden_states_over_pp = True

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            """Outside `forward`, which may be compiled."""
            output = super().__call__(*args, **kwargs)
            hidden_states, taps = output if isinstance(output, tuple) else (output, [])
            taps = taps[len(taps) - self._count_own_taps() :]
            if get_pp_group().is_last_rank:
                return (hidden_states, taps) if taps else hidden_states
            streams = {"hidden_states": hidden_states, "residual": torch.zeros_like(hidden_states)}
            return IntermediateTensors(streams | self.pack_local_aux_hidden_states(taps))

        def _count_own_taps(self) -> int:
            """One on the boundary is the earlier stage's, though DeepSeek takes it on both."""
            first = self.start_layer + 1 if self.start_layer else 0
            return sum(first <= layer <= self.end_layer for layer in self.aux_hidden_state_layers)

    Relaying.__name__ = stock.__name__
    return Relaying


def relay_taps(model: nn.Module, layers: Sequence[int]) -> None:
    """`layers` counts as vLLM does. Any other decoder is left for vLLM to serve or refuse."""
    for decoder in list(model.modules()):
        stock = type(decoder)
        if stock.__name__ not in _DECODERS:
            continue
        replace_decoder_class(decoder, _relaying(stock), layers)
        if not get_pp_group().is_last_rank:
            pose_as_last_stage(decoder, sys.modules[stock.forward.__module__], norm=_Sum())
