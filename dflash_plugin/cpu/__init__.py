"""The vLLM platform for machines without a GPU."""
