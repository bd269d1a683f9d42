"""The vLLM versions that this package is tested with. It imports none of them."""

import logging
import os
from functools import cache
from importlib import metadata

from packaging.version import InvalidVersion, Version

TESTED_VLLM = ("0.35", "0.36")  # Oldest first.
ALLOW_UNTESTED = "DFLASH_PLUGIN_ALLOW_UNTESTED_VLLM"

WHILE_INACTIVE = (
    'A --speculative-config with "speculator_options", or with method "dflash" and no "model", '
    "will fail in vLLM's own words. Any other runs on vLLM's own DFlash: no trees, lookup, budget "
    "or pair check, and fewer accepted tokens if the draft's target_layer_ids are unsorted."
)
REMEDIES = (
    f"Upgrade dflash-plugin, or run `pip install 'vllm=={TESTED_VLLM[-1]}.*'`, or set "
    f"{ALLOW_UNTESTED}=1 to try this vLLM regardless."
)

logger = logging.getLogger("vllm.dflash_plugin")  # vLLM gives handlers only to its own loggers.


def _is_tested(version: str) -> bool:
    """A nightly build carries the last release's minor number, with the next release's code."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return False
    return f"{parsed.major}.{parsed.minor}" in TESTED_VLLM and not parsed.is_prerelease


def describe_untested_vllm() -> str | None:
    """None if the installed vLLM is a tested one."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = "none"
    if _is_tested(version):
        return None
    tested = " and ".join(f"{minor}.x" for minor in TESTED_VLLM)
    return f"dflash-plugin is tested with the releases {tested} of vLLM, and found {version}."


def list_versions() -> list[str]:
    """Of what a kernel's speed depends on. vLLM pins its backends' packages."""
    own = metadata.distributions(name="dflash-plugin")  # It may not be installed.
    return [*map(metadata.version, ("vllm", "torch", "triton")), *(each.version for each in own)]


def allows_untested_vllm() -> bool:
    return os.environ.get(ALLOW_UNTESTED, "").lower() in ("1", "true")


@cache
def can_attach() -> bool:
    """Beside an untested vLLM, this warns once. That vLLM must still serve as it would alone."""
    untested = describe_untested_vllm()
    if untested is None:
        return True
    if allows_untested_vllm():
        logger.warning(
            "%s It runs regardless, because %s is set, and enforces its start-up checks. "
            "`dflash-plugin doctor` lists what has changed in this vLLM.",
            untested,
            ALLOW_UNTESTED,
        )
        return True
    logger.warning("%s So it is not active. %s %s", untested, WHILE_INACTIVE, REMEDIES)
    return False
