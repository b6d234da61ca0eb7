"""Fits a model to a store: builds it, says what it needs, and scales its features."""
