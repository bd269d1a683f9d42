"""Attaches the plugin. Our DFlash model takes the place of vLLM's, which gets another name."""

from collections.abc import Callable

from vllm import ModelRegistry
from vllm.config import SpeculativeConfig

from dflash_plugin.engine.compat.config import (
    patch_config_class,
    patch_draft_configuration,
    patch_engine_configuration,
    patch_missing_draft,
)
from dflash_plugin.engine.compat.scheduler import patch_grammar_masks
from dflash_plugin.engine.config.checkpoint import configure_draft
from dflash_plugin.engine.config.fallback import builtin_name
from dflash_plugin.engine.scheduler import grammar
from dflash_plugin.options.schema import asks_for_lookup, asks_for_lookup_alone, is_resolved

BUILTIN = {
    "DFlashDraftModel": "qwen3_dflash:DFlashQwen3ForCausalLM",
    "DFlash2DraftModel": "qwen3_dflash2:DFlash2Qwen3ForCausalLM",
}


def register_with_vllm() -> None:
    patch_draft_configuration(configure_draft)
    patch_missing_draft(draft_in_target, config_without_draft)
    patch_config_class(config_with_options)
    patch_engine_configuration()
    patch_grammar_masks(grammar.has_branches, grammar.mask_nodes)
    for architecture, location in BUILTIN.items():  # Last, as this cannot be taken back.
        ModelRegistry.register_model(
            builtin_name(architecture), f"vllm.model_executor.models.{location}"
        )
        # Named through the package, vLLM's cached facts about it follow a change to any file.
        ModelRegistry.register_model(
            architecture, "dflash_plugin.engine.propose.dflash.model:DFlashDraft"
        )


def config_with_options(
    spec: SpeculativeConfig, find_class: Callable[[SpeculativeConfig], type]
) -> type:
    from dflash_plugin.engine.config.wrapped import wrap_config_class

    found = find_class(spec)
    if "speculator_options" in found.supported_options:  # type: ignore[attr-defined]
        return found
    return wrap_config_class(spec, find_class)


def draft_in_target(spec: SpeculativeConfig) -> str | None:
    options = spec.speculator_options or {}
    if is_resolved(options) or asks_for_lookup_alone(options):
        return None
    return spec.get_subfolder_checkpoint("dflash", required=False) or None


def config_without_draft(spec: SpeculativeConfig) -> type:
    from dflash_plugin.engine.config.lookup import LookupConfig

    options = spec.speculator_options or {}
    if not (is_resolved(options) or asks_for_lookup(options)):
        raise ValueError(
            'The speculative config has no "model". Give a DFlash draft there, or serve without '
            'one: "speculator_options": {"lookup": true}.'
        )
    return LookupConfig
