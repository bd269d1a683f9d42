"""Has vLLM build the config that it would on a given GPU, on a machine that has none."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm import EngineArgs
from vllm.platforms import current_platform

from dflash_plugin.cpu.platform import GpuEmulationPlatform
from dflash_plugin.engine.compat.patch import Patch, set_fields

_BATCH_DEFAULTS = Patch(
    "vllm.engine.arg_utils.EngineArgs.get_batch_defaults",
    cause="A batch's default limits follow the device, and bound the size of a tree",
    until="vLLM can build a config for a device that is not there",
)


class _ConfiguringPlatform(GpuEmulationPlatform):
    """No engine starts on it, so it refuses nothing for want of a kernel."""

    @classmethod
    def refuse_replayssm(cls, vllm_config: object) -> None:
        pass

    def is_sleep_mode_available(self) -> bool:
        return True

    def is_cumem_allocator_available(self) -> bool:
        return True


@contextmanager
def _as_platform(platform: type) -> Iterator[None]:
    own = type(current_platform)
    set_fields(current_platform, __class__=platform)
    try:
        yield
    finally:
        set_fields(current_platform, __class__=own)


@contextmanager
def configuring_for_gpu(name: str, nbytes: int) -> Iterator[None]:
    class Card(_ConfiguringPlatform):
        def is_cpu(self) -> bool:
            return False

        def get_device_name(self) -> str:
            return name

        def get_device_total_memory(self) -> int:
            return nbytes

    with _as_platform(Card):
        defaults = EngineArgs.get_batch_defaults(1)
    original = _BATCH_DEFAULTS.replace(staticmethod(lambda _: defaults))
    try:
        with _as_platform(_ConfiguringPlatform):
            yield
    finally:
        _BATCH_DEFAULTS.replace(original)
