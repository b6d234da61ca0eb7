"""The error that this package raises for a user's mistake."""


class DataError(Exception):
    """A table, store or path cannot be used. The message names the cause."""
