class CommandError(Exception):
    """A failure that the user can mend. It is printed with no traceback."""
