"""The references of the spatial family, by the topics of `unified.zoo.spatial`."""
