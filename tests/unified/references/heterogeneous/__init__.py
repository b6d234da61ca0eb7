"""The references of the heterogeneous family."""
