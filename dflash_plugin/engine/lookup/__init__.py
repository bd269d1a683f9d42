"""Serving with no draft: lookup proposes alone."""
