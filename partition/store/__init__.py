"""The store: its manifest, and how it is written, published and read."""
