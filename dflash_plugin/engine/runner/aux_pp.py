"""Passes aux hidden states down a pipeline, for the decoders that drop them between ranks.

Such a decoder returns them only on the last rank. So an earlier one runs as if it were the last,
with a sum in place of the final norm. Its own code then collects them, just as on one rank, and
vLLM's runner carries them as it does for any other model.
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

from dflash_plugin.engine.compat.models import pose_as_last_rank, replace_decoder_class

_DECODERS = ("DeepseekV2Model", "Qwen3MoeModel", "Qwen3NextModel", "Qwen3_5Model")


class _Sum(PPMissingLayer):
    """It is still a missing layer to whatever loads weights."""

    @override
    def forward(
        self, hidden_states: torch.Tensor, residual: torch.Tensor
    ) -> tuple[torch.Tensor, None]:
        return hidden_states + residual, None


def _forwarding(original: type) -> type:
    bases = (original,) if issubclass(original, EagleModelMixin) else (original, EagleModelMixin)

    class Forwarding(*bases):  # type: ignore[misc]
        supports_aux_hidden_states_over_pp = True

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            """Outside `forward`, which may be compiled."""
            output = super().__call__(*args, **kwargs)
            hidden_states, aux_hidden_states = output if isinstance(output, tuple) else (output, [])
            aux_hidden_states = aux_hidden_states[
                len(aux_hidden_states) - self._count_own_aux_layers() :
            ]
            if get_pp_group().is_last_rank:
                return (hidden_states, aux_hidden_states) if aux_hidden_states else hidden_states
            streams = {"hidden_states": hidden_states, "residual": torch.zeros_like(hidden_states)}
            return IntermediateTensors(
                streams | self.pack_local_aux_hidden_states(aux_hidden_states)
            )

        def _count_own_aux_layers(self) -> int:
            """One on the boundary is the earlier rank's, though DeepSeek takes it on both."""
            first = self.start_layer + 1 if self.start_layer else 0
            return sum(first <= layer <= self.end_layer for layer in self.aux_hidden_state_layers)

    Forwarding.__name__ = original.__name__
    return Forwarding


def forward_aux_hidden_states(model: nn.Module, layers: Sequence[int]) -> None:
    """`layers` counts as vLLM does. Any other decoder is left for vLLM to serve or refuse."""
    for decoder in list(model.modules()):
        original = type(decoder)
        if original.__name__ not in _DECODERS:
            continue
        replace_decoder_class(decoder, _forwarding(original), layers)
        if not get_pp_group().is_last_rank:
            pose_as_last_rank(decoder, sys.modules[original.forward.__module__], norm=_Sum())
