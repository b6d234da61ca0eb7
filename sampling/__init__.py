"""A store to mini-batches: plan the seeds, sample their neighbourhoods, fetch the features, and prefetch."""
