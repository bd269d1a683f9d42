"""From the target's hidden states to each request's proposal."""
