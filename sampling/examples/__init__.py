"""What a step learns from: the examples of each split, their negatives, and the order in which they come."""
