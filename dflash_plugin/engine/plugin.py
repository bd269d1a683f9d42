"""Puts our draft model in place of vLLM's, and keeps vLLM's under another name."""

from vllm import ModelRegistry

from dflash_plugin.engine.compat.config import (
    patch_draft_configuration,
    patch_engine_configuration,
    patch_missing_draft,
)
from dflash_plugin.engine.compat.scheduler import patch_grammar_masks
from dflash_plugin.engine.config.checkpoint import config_without_draft, configure_draft
from dflash_plugin.engine.scheduler import grammar

BUILTIN = {
    "DFlashDraftModel": "qwen3_dflash:DFlashQwen3ForCausalLM",
    "DFlash2DraftModel": "qwen3_dflash2:DFlash2Qwen3ForCausalLM",
}


def builtin_name(architecture: str) -> str:
    return f"{architecture}BuiltIn"


def register_with_vllm() -> None:
    patch_draft_configuration(configure_draft)
    patch_missing_draft(config_without_draft)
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
