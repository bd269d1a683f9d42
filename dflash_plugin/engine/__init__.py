"""The adapter to vLLM: config, draft model, proposer, runner and tree attention."""
