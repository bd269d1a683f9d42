"""The KV connectors beside which trees and one recurrent state are safe.

A step's rows are in their final slots, and its states are whole, only once `sample` has committed
it. So a connector must save after that, or save only tokens that the scheduler already has.
"""

from collections.abc import Iterator, Mapping
from typing import Any

_LMCACHE_MP = "LMCacheMPConnector"
# They send a request's blocks once its prefill has ended. Mooncake's layer-wise mode sends during
# the forward pass, but only a prompt's chunks.
_SPLITTING = frozenset({
    "NixlConnector", "NixlPullConnector", "NixlPushConnector",
    "MooncakeConnector", "MooncakePullConnector",
})  # fmt: skip
KNOWN_CONNECTORS = _SPLITTING | frozenset({
    # They store from `wait_for_save`, and no further than the scheduler's own tokens.
    "OffloadingConnector", "SimpleCPUOffloadConnector", "MooncakeStoreConnector", _LMCACHE_MP,
    # It may store layer by layer. The last token that the scheduler has is a tree's root.
    "LMCacheConnectorV1",
    # They save nothing.
    "DecodeBenchConnector", "PrefillBenchConnector",
})  # fmt: skip
_LMCACHE_MODULE = "lmcache.integration.vllm.lmcache_mp_connector"  # vLLM prefers it to its own.


def list_connectors(settings: Mapping[str, Any]) -> Iterator[str]:
    """From the keys of `--kv-transfer-config`. One from the user's own module has its full name."""
    name, module = settings.get("kv_connector"), settings.get("kv_connector_module_path")
    if module and module != _LMCACHE_MODULE:
        yield f"{module}.{name}"
    elif name == "MultiConnector":
        for inner in (settings.get("kv_connector_extra_config") or {}).get("connectors") or ():
            yield from list_connectors(inner)
    elif name:
        yield name


def is_split(connectors: list[str]) -> bool:
    return not _SPLITTING.isdisjoint(connectors)


def reason_in_connectors(connectors: list[str], is_recurrent: bool) -> str | None:
    """Why the target must keep vLLM's own layers."""
    for name in connectors:
        if name not in KNOWN_CONNECTORS:
            return f"the KV connector {name} is unknown, and might save a tree's rejected rows"
        if name == _LMCACHE_MP and is_recurrent:
            return f"{name} cannot tell one_state's stored states from vLLM's own"
    return None
