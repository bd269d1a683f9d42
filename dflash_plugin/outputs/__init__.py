"""A command removes or replaces only what it can show that we wrote, and never its own input."""
