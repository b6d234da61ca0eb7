"""What follows from a layer's slots alone, or from them and a graph."""
