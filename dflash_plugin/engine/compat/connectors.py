"""Patches that keep a KV connector from mixing caches of two layouts.

`one_state` narrows a recurrent layer's convolution window, and the state that follows it in the
page moves. The page's size may stay the same, so vLLM's checks may pass. An engine whose layout is
vLLM's own is left as it is, and can still be paired with one that has no plugin.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from dflash_plugin.engine.compat.config import our_options
from dflash_plugin.engine.compat.patch import Patch, set_fields

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1."
_ASKS_THE_SPECULATOR = "a speculator can add to what identifies a cache's layout"
_STORE_SUFFIX = "@one_state"
_ONE_STATE_INDEX = 1_000_000  # Added to a layer's index.


def _has_one_state(config: VllmConfig) -> bool:
    return bool(our_options(config).get("one_state"))


def patch_connectors(names: list[str]) -> None:
    """Only those in use are imported."""
    for name in names:
        if name.startswith("Nixl"):
            _patch_nixl()
        elif name in ("MooncakeConnector", "MooncakePullConnector"):
            _patch_mooncake()
        elif name == "MooncakeStoreConnector":
            _patch_mooncake_store()
        elif name == "OffloadingConnector":
            _patch_offloading()


@cache
def _patch_nixl() -> None:
    """Remove this when NIXL's handshake compares every layer's shapes, and names what differs."""

    @Patch(
        _CONNECTORS + "nixl.base_worker.compute_nixl_compatibility_hash",
        cause="The hash covers none of our options. vLLM prints both sides' when it refuses",
        until=_ASKS_THE_SPECULATOR,
    ).wrap
    def compute(original: Callable, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> str:
        options = our_options(vllm_config)
        named = [f" with {k}={options[k]}" for k in ("one_state", "draft_window") if options.get(k)]
        return original(vllm_config, *args, **kwargs) + "".join(named)

    @Patch(
        _CONNECTORS + "nixl.base_worker.NixlBaseConnectorWorker.add_remote_agent",
        cause="Many deployments turn enforce_handshake_compat off, and nothing else compares the "
        "convolution's window",
        until="no tested version has ssm_sizes: the later ones compare the states' shapes",
    ).wrap
    def add(
        original: Callable, worker: Any, nixl_agent_meta: Any, *args: Any, **kwargs: Any
    ) -> str:
        if hasattr(nixl_agent_meta, "ssm_sizes") and our_options(worker.vllm_config):
            window, state = worker._mamba_ssm_size
            remote_window, remote_state = nixl_agent_meta.ssm_sizes
            if window * remote_state != remote_window * state:  # Whatever the two TP sizes.
                raise RuntimeError(
                    "The two sides' recurrent states differ in layout. Give both the same "
                    "one_state, and without it the same num_speculative_tokens."
                )
        return original(worker, nixl_agent_meta, *args, **kwargs)


@cache
def _patch_mooncake() -> None:
    @Patch(
        _CONNECTORS + "mooncake.mooncake_connector.MooncakeConnectorWorker.register_kv_caches",
        cause="The two sides compare only each layer's name, index and page size. With another "
        "index, a side that has no plugin refuses us too. The layer-wise mode compares shapes",
        until="every mode compares the shapes of the states",
    ).wrap
    def register(original: Callable, worker: Any, kv_caches: dict) -> None:
        original(worker, kv_caches)
        if _has_one_state(worker.vllm_config) and not getattr(worker, "_layerwise", False):
            indices = [index + _ONE_STATE_INDEX for index in worker.registered_layer_indices]
            set_fields(worker, registered_layer_indices=indices)

    @Patch(
        _CONNECTORS + "mooncake.mooncake_connector._align_transfer_regions",
        cause="Its refusal would name an index, and not the option",
        until="every mode compares the shapes of the states",
    ).wrap
    def align(
        original: Callable, local_regions: list, remote_regions: list, **kwargs: Any
    ) -> tuple[list, list, str | None]:
        local, remote = (
            any(region.layer_index >= _ONE_STATE_INDEX for region in regions)
            for regions in (local_regions, remote_regions)
        )
        if local != remote:
            message = "Only one side has dflash-plugin's one_state. Set it alike on both."
            return [], [], message
        return original(local_regions, remote_regions, **kwargs)


@cache
def _patch_mooncake_store() -> None:
    @Patch(
        _CONNECTORS + "mooncake_store.worker._resolve_cache_prefix",
        cause="Engines of either layout would read and write the same keys",
        until=_ASKS_THE_SPECULATOR,
    ).wrap
    def resolve(original: Callable, vllm_config: VllmConfig) -> str:
        return original(vllm_config) + (_STORE_SUFFIX if _has_one_state(vllm_config) else "")


@cache
def _patch_offloading() -> None:
    @Patch(
        _CONNECTORS + "offloading_connector.build_offloading_config",
        cause="Tiers that outlive an engine, or that engines share, go by the model's name",
        until=_ASKS_THE_SPECULATOR,
    ).wrap
    def build(original: Callable, vllm_config: VllmConfig, kv_cache_config: Any) -> Any:
        config = original(vllm_config, kv_cache_config)
        if not _has_one_state(vllm_config):
            return config
        return replace(config, model=replace(config.model, name=config.model.name + _STORE_SUFFIX))
