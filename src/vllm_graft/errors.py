"""Errors whose message is meant for the user as it stands."""


class GraftError(Exception):
    """Something that the user can put right. The command line prints it without a traceback."""


class UnsupportedError(GraftError, ValueError):
    """A model or option that cannot be served here."""
