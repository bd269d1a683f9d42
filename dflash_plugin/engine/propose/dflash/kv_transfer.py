"""Shows the draft's layers to a KV connector that moves the cache layer by layer."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

from dflash_plugin.engine.propose.dflash.inputs import Metadata
from dflash_plugin.engine.propose.dflash.model import DFlashDraft


@contextmanager
def transferring_layers(draft: DFlashDraft, metadata: Metadata) -> Iterator[None]:
    """For a step in which the draft's attention does not run in Python, which would do this.

    The block must store the step's context.
    """
    connector = get_kv_transfer_group() if has_kv_transfer_group() else None
    if connector is None or not connector.has_connector_metadata():
        yield
        return
    layers = [attention.attn for attention in draft.attentions]
    for layer in layers:
        connector.wait_for_layer_load(layer.layer_name)
    yield
    for layer in layers:
        connector.save_kv_layer(layer.layer_name, layer.kv_cache, metadata.get(layer.layer_name))
