"""Logits processors that read each node's own path."""
