"""Trains a draft for a target, with transformers and no engine."""
