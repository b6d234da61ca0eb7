"""The references of the geometric family."""
