"""Runs in the scheduler's process and in the API server."""
