"""Patches to the target's model code, so that it returns the hidden states that the draft reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

from dflash_plugin.engine.compat.patch import Patch

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import SpeculativeConfig
    from vllm.model_executor.models.interfaces import EagleModelMixin

_FORWARDS_AUX = "each decoder passes its own aux hidden states down a pipeline"
_DECODER_CLASS = Patch(
    "vllm.model_executor.models.deepseek_v2.DeepseekV2Model.__class__",
    cause="This decoder, like Qwen3-MoE's and Qwen3.5's, drops aux hidden states between ranks",
    until=_FORWARDS_AUX,
)
_FINAL_NORM = Patch(
    "vllm.model_executor.models.deepseek_v2.DeepseekV2Model.norm",
    cause="A rank that poses as the last must not normalise its output",
    until=_FORWARDS_AUX,
)
_POSES_AS_LAST_RANK = Patch(
    "vllm.model_executor.models.deepseek_v2.get_pp_group",
    cause="Such a decoder returns its aux hidden states only on the last rank",
    until=_FORWARDS_AUX,
)
_POSES_AS_FIRST_RANK = Patch(
    "vllm.model_executor.models.deepseek_v2.get_pp_group",
    cause="DeepSeek-V3 builds its embedding only on the first rank, and the draft is on the last",
    until="it asks spec_decode_needs_target_embed, as other models do",
)


@cache
def patch_aux_layer_setting(prepare: Callable[[nn.Module, SpeculativeConfig], None]) -> None:
    @Patch(
        "vllm.v1.worker.gpu.model_runner.set_eagle3_aux_hidden_state_layers",
        cause="The loaded target must be adapted before vLLM sets its aux layers and sizes buffers",
        until=f"DeepSeek-V4 can return every stream, and {_FORWARDS_AUX}",
    ).wrap
    def set_layers(
        original: Callable, model: nn.Module, spec_config: SpeculativeConfig, use_pp: bool = False
    ) -> None:
        prepare(model, spec_config)
        original(model, spec_config, use_pp)


def replace_decoder_class(decoder: EagleModelMixin, cls: type, layers: Sequence[int]) -> None:
    """Some models set their aux layers without numbering them, so that is done here."""
    _DECODER_CLASS.replace(cls, on=decoder)
    decoder._set_aux_hidden_state_layers(tuple(layers))


def pose_as_last_rank(decoder: nn.Module, module: ModuleType, norm: nn.Module) -> None:
    """To the code of `decoder`, which is in `module` and has been built."""
    pp_group = SimpleNamespace(is_first_rank=module.get_pp_group().is_first_rank, is_last_rank=True)
    _POSES_AS_LAST_RANK.replace(lambda: pp_group, on=module)
    _FINAL_NORM.replace(norm, on=decoder)


@contextmanager
def embedding_on_last_rank() -> Iterator[None]:
    """While the target is built."""
    pp_group = SimpleNamespace(is_first_rank=True, is_last_rank=True)
    original = _POSES_AS_FIRST_RANK.replace(lambda: pp_group)
    try:
        yield
    finally:
        _POSES_AS_FIRST_RANK.replace(original)
