"""A KV connector that moves nothing."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


class _NoTransfers(KVConnectorMetadata):
    pass


class IdleConnector(KVConnectorBase_V1, SupportsHMA):
    def _do_nothing(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _do_nothing
    update_state_after_alloc = _do_nothing

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return _NoTransfers()

    def request_finished_all_groups(self, request, block_ids):
        return False, {"do_remote_prefill": True}
