"""The adapter to vLLM. Imports go from runner to verify, propose, config, scheduler and compat."""
