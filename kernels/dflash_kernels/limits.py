"""Limits that a config can be held to without importing torch."""

MAX_GDN_ROWS = 64  # A recurrent layer's work on a tree is cubic in its rows.
