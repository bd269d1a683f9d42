"""The worker's step and its start-up."""
