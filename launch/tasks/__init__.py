"""What is learned: a task gives its examples, its head, its loss and its metrics."""
