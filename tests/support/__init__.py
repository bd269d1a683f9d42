"""Fixtures and oracles that the tests share."""
