"""Decides whether the CPU platform serves. It runs before vLLM imports Triton."""

import glob
import logging
import os
import sys
from functools import cache

_PLATFORM = "dflash_plugin.cpu.platform.PortableCpuPlatform"
_GPU_EMULATION = "dflash_plugin.cpu.platform.GpuEmulationPlatform"
_GPU_FILES = ("/dev/nvidia[0-9]*", "/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_ANNOUNCED = "_DFLASH_PLUGIN_CPU_ANNOUNCED"  # Child processes inherit it, and keep quiet.

logger = logging.getLogger("vllm.dflash_plugin")


def _setting(name: str, *choices: str) -> str:
    """vLLM would log an exception from a platform plugin and carry on, so a bad value exits."""
    value = os.environ.get(name) or choices[0]
    if value not in choices:
        raise SystemExit(f"{name} is {value!r}; set it to {' or '.join(choices)}.")
    return value


def cpu_mode() -> str:
    return _setting("DFLASH_PLUGIN_CPU", "auto", "1", "0")


def uses_native_kernels() -> bool:
    return _setting("DFLASH_PLUGIN_CPU_KERNELS", "native", "interpret") == "native"


def emulates_gpu() -> bool:
    return _setting("DFLASH_PLUGIN_CPU_PATH", "cpu", "gpu") == "gpu"


def gpu_files() -> list[str]:
    return sorted(path for pattern in _GPU_FILES for path in glob.glob(pattern))


def _other_platform() -> str | None:
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    detectors = {**builtin_platform_plugins, **load_plugins_by_group(PLATFORM_PLUGINS_GROUP)}
    for name, detect in detectors.items():
        try:
            if name != "dflash_cpu" and detect():
                return name
        except Exception:  # vLLM takes this to mean "not here", and reports it itself.
            continue
    return None


@cache
def activate() -> str | None:
    mode = cpu_mode()
    kernels = "native" if uses_native_kernels() else "interpreted"
    if mode == "0" or (mode == "auto" and _other_platform()):
        return None
    if mode == "auto" and (files := gpu_files()):
        logger.warning(
            "dflash-plugin: %s exists but vLLM finds no GPU, so the driver may be broken. Mend it, "
            "or set DFLASH_PLUGIN_CPU=1 to serve on the CPU.",
            files[0],
        )
        return None
    if "triton.language" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        _interpret_loaded_triton()
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or vLLM, finding no driver, turns Triton off.
    if not os.environ.get(_ANNOUNCED):
        why = "DFLASH_PLUGIN_CPU is 1" if mode == "1" else "there is no accelerator"
        logger.info("dflash-plugin serves on the CPU, with %s kernels, because %s.", kernels, why)
        os.environ[_ANNOUNCED] = "1"
    return _GPU_EMULATION if emulates_gpu() else _PLATFORM


def _interpret_loaded_triton() -> None:
    """Triton's own library functions choose between compiler and interpreter on import."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    for name, module in list(sys.modules.items()):
        if name.startswith("triton.language"):
            for key, value in list(vars(module).items()):
                if isinstance(value, JITFunction):
                    setattr(module, key, InterpretedFunction(value.fn))
