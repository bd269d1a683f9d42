"""Lookup: what followed a text's ending in that text, in earlier answers and in a prediction."""
