class DistillError(ValueError):
    """Training cannot go on. The message names the cause and the fix."""
