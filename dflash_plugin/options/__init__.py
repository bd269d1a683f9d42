"""What the user asks for, and what a deployment gets. It needs neither torch nor vLLM."""
