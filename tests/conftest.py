import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("harness", "tests.support")

from harness.caches import keep_vllms_cache_apart  # noqa: E402

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Tests look inside the engine.
os.environ["VLLM_NO_USAGE_STATS"] = "1"
keep_vllms_cache_apart()
gc.set_threshold(200_000)  # As `support/site` does in the processes that tests start.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Tests run side by side. With one thread a server may also fork, which halves its start-up.
    os.environ.update(OMP_NUM_THREADS="1", VLLM_WORKER_MULTIPROC_METHOD="fork")
    torch.set_num_threads(1)

    from dflash_plugin.cpu import interpreter  # Triton reads its variable on import.

    interpreter.speed_up()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def quick_imports_and_planted_timings():
    from tests.support.clocks import plant_usual_prices
    from tests.support.warm import PYTHONPATH

    plant_usual_prices()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", PYTHONPATH, prepend=os.pathsep)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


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

    from harness.pairs import SMOL

    if is_offline_mode():
        return
    revision = model_info(SMOL).sha
    for name in _SMOL_FILES:
        hf_hub_download(SMOL, name, revision=revision)
