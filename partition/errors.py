"""The errors that this package raises for a user's mistake."""


class DataError(Exception):
    """A table, store or path cannot be used. The message names the cause."""


class DiskFullError(DataError, OSError):
    """A build has run out of disk. Unlike other refusals, it may go on where it stopped."""
