"""Tiny models, an in-process engine and oracles, for the tests and the benchmarks."""
