"""Finds what a new vLLM has changed under the plugin, without importing it."""
