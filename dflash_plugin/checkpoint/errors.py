"""The ways in which a draft can turn out not to be one that we serve."""


class DraftError(ValueError):
    """It cannot be served. The message names the cause and the fix."""


class OtherMethod(DraftError):
    """It belongs to another method, or to one of DFlash's relatives."""


class BuiltinOnly(DraftError):
    """vLLM's own DFlash serves it and we do not."""


class UnstatedSizes(DraftError):
    """A target's config leaves its sizes to its class, which only the server loads."""
