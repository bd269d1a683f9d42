"""The draft model, DFlash and DFlash2 alike, on vLLM's parallel layers."""

from dflash_plugin.engine.propose.dflash.model.draft import DFlashDraft

__all__ = ["DFlashDraft"]
