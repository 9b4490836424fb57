"""The errors that users are meant to read."""


class UserError(Exception):
    """A mistake in the configuration, the data or the environment.

    It is shown without a traceback, so the message names the key, path or `file:line` and what to do.
    """
