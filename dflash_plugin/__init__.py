"""DFlash speculative decoding for vLLM.

vLLM imports this module in every process and only logs a failure, so it holds the two entry
points and imports nothing heavy.
"""

from functools import cache


@cache
def register() -> None:
    """Entry point `dflash` in `vllm.general_plugins`. An error here would stop every server."""
    from dflash_plugin.engine.compat import patch, versions

    if not versions.can_attach():
        return
    try:
        with patch.all_or_none():
            from dflash_plugin.engine.plugin import register_with_vllm

            register_with_vllm()
    except Exception:
        versions.logger.exception(
            "dflash-plugin could not attach itself to this vLLM, so it is not active. %s "
            "Run `dflash-plugin doctor`.",
            versions.WHILE_INACTIVE,
        )


def cpu_platform() -> str | None:
    """Entry point `dflash_cpu` in `vllm.platform_plugins`."""
    from dflash_plugin.engine.compat.versions import can_attach

    if not can_attach():
        return None
    from dflash_plugin.cpu.activation import activate

    return activate()
