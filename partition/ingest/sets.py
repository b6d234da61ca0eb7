"""Checks that the nodes and the edges of a set of small graphs each lie in one graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from partition.errors import DataError
from partition.external.team import Team
from partition.graph import Graph
from partition.ingest.agreement import find_first


class Membership:
    """The graph of every node, which each rank holds in 4 bytes a node. Its constructor is a collective."""

    def __init__(self, team: Team, graph: Graph, tableless: list[str]) -> None:
        lacking = tableless + [ntype for ntype, nodes in graph.nodes.items() if "graph" not in nodes.columns]
        if lacking:
            raise DataError(f"in a set of graphs every node needs a graph_id column; set data.nodes.{lacking[0]}.graph")
        self._team = team
        self._nodes = graph.nodes
        self._graphs = {name: team.concatenate(nodes.columns["graph"].mapped()) for name, nodes in graph.nodes.items()}
        self._first_crossing: list[Any] | None = None

    def check(self, types: Mapping[str, str], ends: Mapping[str, np.ndarray], where: str) -> None:
        """Notes the first edge that joins two graphs. `types` and `ends` have the keys `src` and `dst`."""
        src, dst = (self._graphs[ntype][ends[end]] for end, ntype in types.items())
        if self._first_crossing is None and (src != dst).any():
            row = int((src != dst).argmax())
            self._first_crossing = [where, *((ntype, int(ends[end][row])) for end, ntype in types.items())]

    def refuse_crossing(self) -> None:
        """Refuses the first such edge that any rank has noted. Collective."""
        if crossing := find_first(self._team, self._first_crossing):
            where, src, dst = crossing
            raise DataError(
                f"the edge from {self._find_id(*src)!r} to {self._find_id(*dst)!r} in {where} joins two graphs of the "
                'set; node ids run through the whole set, and `graph: ""` ignores the graph_id column'
            )

    def _find_id(self, ntype: str, number: int) -> int | str:
        nodes = self._nodes[ntype]
        row = number - nodes.bounds[self._team.rank]
        return find_first(self._team, nodes.ids.mapped()[row].as_py() if 0 <= row < len(nodes.ids) else None)
