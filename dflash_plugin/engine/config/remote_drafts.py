"""Fetches the config of a draft that only vLLM can reach: on ModelScope, or in an object store."""

from functools import cache

from vllm import envs

from dflash_plugin.checkpoint import source


def is_remote(model: str) -> bool:
    from vllm.transformers_utils.runai_utils import is_runai_obj_uri

    return is_runai_obj_uri(model) or (envs.VLLM_USE_MODELSCOPE and not source.local_path(model))


@cache
def fetch_config(model: str, revision: str | None) -> str:
    """The local folder in which vLLM will also look. The weights are left to its loader."""
    from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
    from vllm.transformers_utils.runai_utils import ObjectStorageModel, is_runai_obj_uri

    patterns = ["*.json", f"*{source.MASK_EMBEDDING}"]
    if not is_runai_obj_uri(model):
        return maybe_download_from_modelscope(model, revision, allow_patterns=patterns)
    store = ObjectStorageModel(url=model)
    store.pull_files(model, allow_pattern=patterns)
    return store.dir


def find_draft(model: str, revision: str | None) -> str:
    """A name under which `checkpoint` can read its config."""
    return fetch_config(model, revision) if is_remote(model) else model
