"""Verifies and commits trees on Gated DeltaNet layers."""
