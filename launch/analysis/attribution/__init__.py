"""Explains a run's predictions: which edges, nodes and input columns each one comes from."""
