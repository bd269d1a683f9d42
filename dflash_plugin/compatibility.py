"""The vLLM versions that this package works with. It imports none of them."""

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


def require_supported_vllm() -> None:
    """vLLM would log an exception from a platform plugin and carry on, so this exits."""
    if fault := vllm_fault():
        raise SystemExit(fault)
