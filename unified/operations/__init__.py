"""Modules that go with any family: encodings, rewiring, what stands between layers, and pooling."""
