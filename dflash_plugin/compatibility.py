"""The vLLM versions that this package works with. It imports none of them."""

import logging
from functools import cache
from importlib import metadata

SUPPORTED_VLLM = "0.35"


def vllm_fault() -> str | None:
    """What is wrong with the installed vLLM and how to mend it, if anything is."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = "none"
    if version.startswith(f"{SUPPORTED_VLLM}."):
        return None
    return (
        f"dflash-plugin needs vLLM {SUPPORTED_VLLM}.x and found {version}. "
        f"Run `pip install 'vllm=={SUPPORTED_VLLM}.*'`, or uninstall dflash-plugin."
    )


@cache
def can_attach() -> bool:
    """Beside another vLLM, this warns once. That vLLM must still serve, as it would without us."""
    fault = vllm_fault()
    if fault:
        # vLLM gives handlers only to loggers under its own name.
        logging.getLogger("vllm.dflash_plugin").warning("dflash-plugin is not active. %s", fault)
    return fault is None
