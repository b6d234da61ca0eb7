"""Rows that are not single nodes, or edges that join more than two."""

from unified.zoo.higher_order import complexes, hypergraphs, pairs, subgraphs

ARCHITECTURES = [entry for topic in (hypergraphs, pairs, subgraphs, complexes) for entry in topic.ARCHITECTURES]
