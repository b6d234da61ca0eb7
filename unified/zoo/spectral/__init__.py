"""Filters of a graph's frequencies. Where H0 is encoded, one layer and the readout make the paper's whole model."""

from unified.zoo.spectral import convolutions, diffusions, directed, eigenbasis, learned_filters

_TOPICS = (convolutions, diffusions, learned_filters, directed, eigenbasis)
ARCHITECTURES = [entry for topic in _TOPICS for entry in topic.ARCHITECTURES]
