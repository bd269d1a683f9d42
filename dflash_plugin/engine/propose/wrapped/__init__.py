"""vLLM's own speculators as sources: MTP, EAGLE, DSpark, a draft model and its other DFlash."""
