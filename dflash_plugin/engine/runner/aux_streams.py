"""All DeepSeek-V4's residual streams as aux hidden states, where vLLM returns only their mean."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

# A layer leaves its last mixing to the next: it returns its output, the streams and two mixes.
Unmixed = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
AuxLayerIds = list[torch.Tensor]


class AuxStreams:
    """Hooks on a decoder that is not compiled. A CUDA graph captures their kernels with its own."""

    def __init__(
        self, mix: Callable[..., torch.Tensor], gather: Callable[..., torch.Tensor]
    ) -> None:
        """`mix` gives [tokens, streams, hidden]. `gather` joins the ranks' shares of the tokens."""
        self._mix = mix
        self._gather = gather
        self._taken: AuxLayerIds = []

    def attach(self, decoder: nn.Module, aux_layers: Sequence[nn.Module]) -> None:
        for layer in aux_layers:
            layer.register_forward_hook(self._take)
        decoder.register_forward_hook(self._return_streams)

    def _take(self, layer: nn.Module, inputs: object, output: Unmixed) -> None:
        """The next layer overwrites these, so they are mixed now."""
        self._taken.append(self._mix(*output).flatten(1))

    def _return_streams(
        self, decoder: nn.Module, inputs: object, output: tuple[torch.Tensor, AuxLayerIds]
    ) -> tuple[torch.Tensor, AuxLayerIds]:
        hidden_states, taken = output[0], self._taken
        self._taken = []
        if decoder.use_sequence_parallel:
            taken = [self._gather(layer_id)[: len(hidden_states)] for layer_id in taken]
        return hidden_states, taken


def return_every_stream(model: nn.Module, aux_layer_ids: Sequence[int]) -> None:
    from vllm.models.deepseek_v4.nvidia import model as deepseek

    (decoder,) = (x for x in model.modules() if isinstance(x, deepseek.DeepseekV4Model))
    hooks = AuxStreams(deepseek.mhc_post_tilelang, deepseek.sp_all_gather)
    hooks.attach(decoder, [decoder.layers[layer_id] for layer_id in sorted(set(aux_layer_ids))])
