"""A run's folder: its checkpoints, learnable embeddings and logs."""
