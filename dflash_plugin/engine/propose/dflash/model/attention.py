"""What the rest of the engine knows of a draft's attention. Each kind has a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import nn
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from dflash_plugin.checkpoint.spec import DraftSpec, Layer


class ContextStore(nn.Module, ABC):
    """Turns the mixed aux hidden states into what the layers' caches hold, for all at once."""

    def __init__(self, spec: DraftSpec, projections: Sequence[LinearBase], first: int) -> None:
        """Each layer's projection gives its cache entry from the output channel `first` on."""
        super().__init__()
        self._spec = spec
        self._projections = list(projections)
        self._first = first
        self.joined_proj = None
        # Only unquantized weights can be cut up and joined.
        if all(type(each.quant_method) is UnquantizedLinearMethod for each in projections):
            width = len(projections) * (sum(projections[0].output_partition_sizes) - first)
            self.joined_proj = ReplicatedLinear(
                spec.hidden_size, width, spec.bias, return_bias=False, prefix="context_proj"
            )

    @property
    def projections_in_use(self) -> list[LinearBase]:
        return [self.joined_proj] if self.joined_proj else self._projections

    def gather_weights(self) -> None:
        """The layers' weights have been loaded, perhaps anew."""
        for name, joined in self.joined_proj.named_parameters() if self.joined_proj else ():
            joined.copy_(torch.cat([getattr(x, name)[self._first :] for x in self._projections]))

    def bind(self, groups: Sequence[int]) -> None:
        """Each layer's cache group. vLLM binds the caches after this, and again after profiling."""
        self._groups = groups

    def project(self, context: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] -> [tokens, layers, entry], before norm and rotary."""
        if self.joined_proj is None:
            return torch.stack([each(context)[:, self._first :] for each in self._projections], 1)
        return self.joined_proj(context).view(len(context), len(self._projections), -1)

    @abstractmethod
    def store(self, projected: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor) -> None:
        """`slots` is [cache groups, at least the tokens]; -1 writes nothing."""


class DraftAttention(nn.Module, ABC):
    """One layer's attention, from the block to the context and to itself."""

    attn: Attention | MLAAttention

    def __init__(self, layer: Layer, rotary: RotaryEmbedding) -> None:
        super().__init__()
        self.causal = layer.causal
        self.rotary_emb = rotary

    @property
    @abstractmethod
    def takes_blocks(self) -> bool:
        """Whether its kernel takes a block as one sequence. Any kernel takes it row by row."""
