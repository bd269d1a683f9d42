"""DFlash speculative decoding for vLLM.

vLLM imports this module in every process and only logs a failure, so it holds the two entry
points and imports nothing heavy.
"""

from dflash_plugin.compatibility import can_attach


def register() -> None:
    """Entry point `dflash` in `vllm.general_plugins`."""
    if not can_attach():
        return
    from dflash_plugin.engine.registration import register_with_vllm

    register_with_vllm()


def cpu_platform() -> str | None:
    """Entry point `dflash_cpu` in `vllm.platform_plugins`."""
    if not can_attach():
        return None
    from dflash_plugin.cpu.activation import activate

    return activate()
