"""`doctor` for a whole `vllm serve` line. vLLM parses it, and the engine's own config decides."""
