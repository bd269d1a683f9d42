"""Quantized layers that need no GPU: a kernel for vLLM's W4A16, and rounded activations."""

import torch
from compressed_tensors.compressors import pack_to_int32, unpack_from_int32
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config

from tests.support.int8 import Int8Config

GROUP = 32
W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["re:.*hidden_projection"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": dict(
                num_bits=4, type="int", symmetric=True, strategy="group", group_size=GROUP
            ),
        }
    },
}


def as_w4a16(tensors):
    """The tensors to store, and the floats that they stand for."""
    stored, restored = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if weight.dim() == 2 and name.endswith(".weight") and "hidden_projection" not in name:
            groups = stored.pop(name).unflatten(1, (-1, GROUP))
            scale = groups.abs().amax(2, keepdim=True) / 7
            levels = (groups / scale).round()
            stored[f"{name}_packed"] = pack_to_int32(levels.flatten(1).to(torch.int8), 4)
            stored[f"{name}_scale"], stored[f"{name}_shape"] = (
                scale[..., 0],
                torch.tensor(weight.shape),
            )
            restored[name] = (levels * scale).flatten(1)
    return stored, restored


class UnpackingKernel(MPLinearKernel):
    get_min_capability = classmethod(lambda cls: 0)
    can_implement = classmethod(lambda cls, config: (True, None))

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        shape = torch.Size(reversed(self.config.partition_weight_shape))
        levels = unpack_from_int32(layer.weight_packed.data, 4, shape)
        weight = levels * layer.weight_scale.data.repeat_interleave(GROUP, 1)
        return torch.nn.functional.linear(x, weight, bias)


def use_unpacking_kernel(monkeypatch):
    from vllm.model_executor.kernels import linear
    from vllm.platforms import PlatformEnum

    monkeypatch.setitem(linear._POSSIBLE_KERNELS, PlatformEnum.CPU, [UnpackingKernel])


def _to_fp8(x):
    return x.to(torch.float8_e4m3fn).float()


def round_to_fp8(x):
    """With a scale for each token."""
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return _to_fp8(x / scale) * scale


def round_to_nvfp4(x):
    """To e2m1, with a scale in fp8 for each 16 values."""
    blocks = x.unflatten(-1, (-1, 16))
    scale = _to_fp8((blocks.abs().amax(-1, keepdim=True) / 6).clamp(2**-9, 448))
    scaled = (blocks / scale).clamp(-6, 6)
    step = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return ((scaled / step).round() * step * scale).flatten(-2)


class RoundedInputs(UnquantizedLinearMethod):
    def __init__(self, rounding):
        super().__init__()
        self._rounding = rounding

    def apply(self, layer, x, bias=None):
        return super().apply(layer, self._rounding(x.float()).to(x.dtype), bias)


def _register(name, rounding):
    @register_quantization_config(name)
    class Config(Int8Config):
        get_name = classmethod(lambda cls: name)
        get_supported_act_dtypes = classmethod(lambda cls: [torch.float32, torch.bfloat16])

        def get_quant_method(self, layer, prefix):
            return RoundedInputs(rounding) if isinstance(layer, LinearBase) else None


_register("test_fp8", round_to_fp8)
_register("test_nvfp4", round_to_nvfp4)
