"""Limits that a config can be held to without importing torch."""

MAX_GDN_ROWS = 64  # A recurrent layer's work on a tree is cubic in its rows.
MIN_TREE_ROWS = 3  # Fewer are a chain, which a backend's own attention verifies.
