"""The error that a person, not a retry, has to fix."""


class UserError(Exception):
    """Bad input or set-up. The message names the cause and the fix, and is shown without a traceback."""
