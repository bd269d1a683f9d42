"""A quantization method for vLLM that needs no GPU: int8, with a scale for each output."""

import torch
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.utils import set_weight_attrs


def quantize(tensors):
    """The tensors to store, and the floats that they stand for."""
    stored, restored = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if weight.dim() == 2:
            scale = weight.abs().amax(1, keepdim=True) / 127
            stored[name], stored[f"{name}_scale"] = (weight / scale).round().to(torch.int8), scale
            restored[name] = stored[name] * scale
    return stored, restored


class Int8Linear(LinearMethodBase):
    def create_weights(self, layer, input_size_per_partition, output_partition_sizes, *_, **extra):
        shapes = {
            "weight": (input_size_per_partition, torch.int8),
            "weight_scale": (1, torch.float32),
        }
        for name, (width, dtype) in shapes.items():
            tensor = torch.nn.Parameter(
                torch.empty(sum(output_partition_sizes), width, dtype=dtype), False
            )
            set_weight_attrs(tensor, {"output_dim": 0, "weight_loader": extra["weight_loader"]})
            layer.register_parameter(name, tensor)

    def apply(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.weight * layer.weight_scale, bias)


@register_quantization_config("test_int8")
class Int8Config(QuantizationConfig):
    get_name = classmethod(lambda cls: "test_int8")
    get_supported_act_dtypes = classmethod(lambda cls: [torch.float32])
    get_min_capability = classmethod(lambda cls: 0)
    get_config_filenames = staticmethod(list)
    from_config = classmethod(lambda cls, config: cls())

    def get_quant_method(self, layer, prefix):
        return Int8Linear() if isinstance(layer, LinearBase) else None
