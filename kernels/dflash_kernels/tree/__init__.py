"""Finds n-gram matches, and builds, lays out and walks trees."""
