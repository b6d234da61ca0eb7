"""What lies on a GPU. It is plain torch, and so is tested on a CPU too."""
