"""Applies the budget of `drafting/` to the engine's steps."""
