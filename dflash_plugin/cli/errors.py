class CommandError(Exception):
    """A failure that the user can mend. It is printed with no traceback."""


class UsageError(CommandError):
    """The arguments are wrong, whatever the files hold. The command exits with 2."""
