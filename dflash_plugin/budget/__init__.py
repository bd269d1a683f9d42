"""Chooses how many draft tokens a step verifies, and whether it drafts. It needs only NumPy."""
