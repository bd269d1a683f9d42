"""The draft model, DFlash and DFlash2 alike, on vLLM's parallel layers."""

from dflash_plugin.engine.draft.model.draft import DFlashDraft

__all__ = ["DFlashDraft"]
