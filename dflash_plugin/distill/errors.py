class DistillError(ValueError):
    """Training cannot go on. The message names the cause and the fix."""


class SettingsError(DistillError):
    """The flags are wrong, whatever the files hold."""
