"""The errors that this package raises for a user's mistake."""


class LayerError(ValueError):
    """A layer cannot be built or run as asked. The message names the cause."""


class WidthError(LayerError):
    """Two slots disagree on a width."""
