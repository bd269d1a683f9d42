"""Runs while vLLM builds its config, before any weight loads."""
