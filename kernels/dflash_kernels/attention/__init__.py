"""Verifies and commits trees on attention layers."""
