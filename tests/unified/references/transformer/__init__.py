"""The references of the transformer family."""
