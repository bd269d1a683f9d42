"""Learns from the text how often a candidate is accepted."""
