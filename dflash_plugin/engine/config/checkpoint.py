"""Reads a draft's config for vLLM, whatever its layout."""

import copy
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from vllm import ModelRegistry
from vllm.config import SpeculativeConfig

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError, OtherMethod
from dflash_plugin.checkpoint.inspection import Inspection, inspect_draft
from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.config.fallback import reason_in_settings
from dflash_plugin.engine.config.remote_drafts import find_draft, is_remote
from dflash_plugin.engine.log import logger


@cache
def _config_format() -> str:
    """A format in which vLLM gets any layout's config as a clean z-lab one."""
    from transformers import Qwen3Config
    from vllm.transformers_utils.config import register_config_parser
    from vllm.transformers_utils.config_parser_base import ConfigParserBase

    @register_config_parser("dflash_plugin")
    class Parser(ConfigParserBase):
        def parse(self, model: Any, revision: str | None = None, **_: Any) -> tuple[dict, Any]:
            config = read_draft(find_draft(str(model), revision), revision).to_config()
            return config, Qwen3Config(**config)

    return "dflash_plugin"


def _has_other_plugins_class(spec: SpeculativeConfig) -> bool:
    """Whether vLLM has been given a DFlash class for an architecture that we do not know."""
    model = find_draft(spec.model, spec.revision)
    config = source.read_json(source.find_config(model, spec.revision))
    for name in config.get("architectures") or ():
        is_marked = name.startswith("DFlash") or name.endswith("DFlash")
        if (name if is_marked else f"DFlash{name}") in ModelRegistry.get_supported_archs():
            return True
    return False


def inspection_of(spec: SpeculativeConfig) -> Inspection | None:
    """None where only vLLM can tell whether it will serve."""
    if spec.method not in ("dflash", None) or spec.custom_method or not spec.model:
        return None
    try:
        model = find_draft(spec.model, spec.revision)
        return inspect_draft(model, spec.revision, is_whole=not is_remote(spec.model))
    except OtherMethod:
        if spec.method is None or _has_other_plugins_class(spec):
            return None
        raise
    except DraftError:
        if spec.method is None or reason_in_settings(spec):  # It may not be our draft.
            return None
        raise


def configure_draft(spec: SpeculativeConfig, configure: Callable[[], None]) -> None:
    """Runs vLLM's own `configure`, with our parser if the draft is ours to serve."""
    inspection = inspection_of(spec)
    if inspection is None:
        return configure()
    for warning in inspection.warnings:
        logger.warning("dflash-plugin: %s", warning)
    if not is_remote(spec.model) and source.local_path(spec.model):
        set_fields(spec, model=str(source.find_folder(spec.model)))
    if inspection.spec is None or inspection.is_relative:
        return configure()
    if spec.num_speculative_tokens is None:
        set_fields(spec, num_speculative_tokens=inspection.spec.trained_depth)
    if inspection.builtin_reason or reason_in_settings(spec):
        return configure()
    target = spec.target_model_config
    set_fields(spec, target_model_config=copy.copy(target))  # The draft takes its format from this.
    set_fields(spec.target_model_config, config_format=_config_format())
    try:
        return configure()
    finally:
        set_fields(spec, target_model_config=target)


def request_aux_layers(spec: SpeculativeConfig, draft: DraftSpec) -> None:
    """vLLM counts the embedding's output as number 0. Workers inherit the variable."""
    layers = sorted({layer_id + 1 for layer_id in draft.aux_layer_ids or ()})
    spec.draft_model_config.hf_config.update({"eagle_aux_hidden_state_layer_ids": layers})
    if draft.aux_stream is not None:
        reads_mixture = draft.aux_stream == "attn_res"
        os.environ["VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"] = "1" if reads_mixture else "0"
