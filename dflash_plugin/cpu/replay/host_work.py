"""Keeps a model's work on the host off the tapes, which would skip it.

vLLM traces one part of a model and never runs that part's Python again, so models do their
bookkeeping around it. Only that part is replayed. It is also watched while it is recorded.
"""

from typing import Any

from torch import nn
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.transformers import TransformersForCausalLM

_PLAIN = (int, float, str, type(None))


def _count_attentions(module: nn.Module) -> int:
    return sum(isinstance(each, AttentionLayerBase) for each in module.modules())


def find_traced_part(model: nn.Module) -> nn.Module | None:
    """The traced module that holds all of the model's attention, if there is one."""
    for module in model.modules():
        is_traced = isinstance(module, TorchCompileWithNoGuardsWrapper)
        if is_traced and _count_attentions(module) == _count_attentions(model):
            # This wrapper is the same for every model. It gets the aux hidden states in a list.
            return model if type(model) is TransformersForCausalLM else module
    return None


def _summarise(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, dict):
        return {key: each if isinstance(each, _PLAIN) else id(each) for key, each in value.items()}
    if isinstance(value, (list, set)):  # It may be refilled with each call's tensors.
        return [each if isinstance(each, _PLAIN) else None for each in value]
    return id(value)


def read_host_state(model: nn.Module) -> dict[str, Any]:
    """What its modules' attributes hold, by name. A tensor's values are not part of that."""
    return {
        f"{path}.{name}".lstrip("."): _summarise(value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if "_hook" not in name
    }
