"""Failures that are shown as a sentence, with no traceback."""


class UserError(Exception):
    """The request or its input is wrong, so trying again cannot help. The message names the cause and the fix."""


class Fault(Exception):
    """The machine, the storage or the arithmetic failed under a valid request."""
