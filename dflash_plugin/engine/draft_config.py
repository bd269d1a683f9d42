"""Reads a draft's config for vLLM, whatever its layout."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

from vllm import envs
from vllm.config import SpeculativeConfig

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import BuiltInOnly, DraftError, OtherMethod
from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.tensors import check_folder
from dflash_plugin.engine.hand_over import reason_in_settings


@cache
def _config_format() -> str:
    """A format in which vLLM gets any layout's config as a clean z-lab one."""
    from transformers import Qwen3Config
    from vllm.transformers_utils.config import register_config_parser
    from vllm.transformers_utils.config_parser_base import ConfigParserBase

    @register_config_parser("dflash_plugin")
    class Parser(ConfigParserBase):
        def parse(self, model: Any, revision: str | None = None, **_: Any) -> tuple[dict, Any]:
            config = read_draft(str(model), revision).to_config()
            return config, Qwen3Config(**config)

    return "dflash_plugin"


def _our_draft(spec: SpeculativeConfig) -> DraftSpec | None:
    if spec.method not in ("dflash", None) or spec.custom_method or not spec.model:
        return None
    if "://" in spec.model or envs.VLLM_USE_MODELSCOPE or reason_in_settings(spec):
        return None  # vLLM fetches or serves it.
    try:
        return read_draft(spec.model, spec.revision)
    except (OtherMethod, BuiltInOnly):
        return None
    except DraftError:
        if spec.method is None:  # It may be any method's draft.
            return None
        raise


def configure_draft(spec: SpeculativeConfig, configure: Callable[[], None]) -> None:
    """Runs vLLM's own `configure`, with our parser if the draft is ours to serve."""
    draft = _our_draft(spec)
    if draft is None:
        return configure()
    if source.local_path(spec.model):
        folder = source.find_folder(spec.model)
        check_folder(draft, folder)
        spec.model = str(folder)
    spec.num_speculative_tokens = spec.num_speculative_tokens or draft.trained_depth
    target = spec.target_model_config
    spec.target_model_config = copy.copy(target)  # The draft takes its format from this.
    spec.target_model_config.config_format = _config_format()
    try:
        return configure()
    finally:
        spec.target_model_config = target
