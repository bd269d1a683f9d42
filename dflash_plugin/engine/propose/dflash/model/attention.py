"""What the rest of the engine knows of a draft's attention. Each kind has a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import nn
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from dflash_plugin.checkpoint.spec import Layer


class ContextStore(nn.Module, ABC):
    """Turns the mixed taps into what the layers' caches hold, for all layers at once."""

    @abstractmethod
    def gather_weights(self) -> None:
        """The layers' weights have been loaded, perhaps anew."""

    @abstractmethod
    def bind(self, groups: Sequence[int]) -> None:
        """Each layer's cache group. vLLM binds the caches after this, and again after profiling."""

    @abstractmethod
    def project(self, context: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] -> what `store` takes."""

    @abstractmethod
    def store(
        self, projected: torch.Tensor, positions: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        """`slot_mapping` is [cache groups, at least the tokens]; -1 writes nothing."""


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


def are_unquantized(projections: Sequence[LinearBase]) -> bool:
    """Only then can their rows be cut out and joined."""
    return all(type(each.quant_method) is UnquantizedLinearMethod for each in projections)
