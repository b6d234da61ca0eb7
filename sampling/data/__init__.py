"""The graph as a job holds it: a store spread over hosts, its views, scratch columns and learnable embeddings."""
