"""Local operators, with the message and the update varied."""

from unified.zoo.spatial import aggregators, convolutions, deep, directed, edges

_TOPICS = (convolutions, aggregators, edges, deep, directed)
ARCHITECTURES = [entry for topic in _TOPICS for entry in topic.ARCHITECTURES]
