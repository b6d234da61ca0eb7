"""The error that this package raises for a user's mistake."""

from partition.errors import DataError


class ConfigError(DataError):
    """The command line or the config cannot be used. The message names the key."""
