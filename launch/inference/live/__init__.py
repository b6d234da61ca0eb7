"""Runs a trained model on a store with a few more nodes and edges, for one request at a time."""
