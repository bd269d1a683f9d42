class OutputError(ValueError):
    """Writing would lose something of the user's. The message names the path and the fix."""
