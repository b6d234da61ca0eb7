"""Messages and updates that respect motions of the nodes' positions.

All run on the graph's own edges, and `model.rewire` gives them a paper's radius or nearest-neighbour graph. Positions
have no periodic images, and every model ends in a linear readout.
"""

from unified.zoo.geometric import distances, line_graph, point_clouds, tensors, vectors

ARCHITECTURES = [
    entry for topic in (distances, point_clouds, line_graph, vectors, tensors) for entry in topic.ARCHITECTURES
]
