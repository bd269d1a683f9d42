"""What the tests keep between runs, outside the checkout. All of it may be deleted."""

import os
from importlib import metadata
from pathlib import Path

# vLLM guesses the method from a "dflash" anywhere in a draft's path.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draft-plugin-tests"


def keep_vllms_cache_apart():
    """Two versions would replace each other's facts about each model, at a cold start apiece."""
    os.environ["VLLM_CACHE_ROOT"] = str(CACHE / f"vllm-{metadata.version('vllm')}")


def inspect_models_in_process():
    """vLLM starts a process for that, so that the import cannot start CUDA."""
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        registry._run_in_subprocess = lambda inspect: inspect()
