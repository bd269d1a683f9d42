import os

import pytest

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Tests look inside the engine.
os.environ["VLLM_NO_USAGE_STATS"] = "1"

_SMOL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


@pytest.fixture(scope="session")
def smol_files():
    """By name, as vLLM starts from whatever is cached if the hub cannot list a revision's files."""
    from huggingface_hub import hf_hub_download, is_offline_mode, model_info

    from tests.support.pairs import SMOL

    if is_offline_mode():
        return
    revision = model_info(SMOL).sha
    for name in _SMOL_FILES:
        hf_hub_download(SMOL, name, revision=revision)
