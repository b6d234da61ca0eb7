"""Cuts the two-step walks into a chunk's nodes into pieces that fit the budget, wherever on them a hub lies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sampling.data.shards import ShardedGraph
from sampling.neighbors.blocks import BlockSampler, Fanout, Frontier
from sampling.neighbors.needs import Needs
from sampling.neighbors.shares import ShareSampler
from unified import Graph

_NO_EDGES = (0, 2**31)  # So small a share has none of a node's edges, but still tells their number.


class WalkPiece(NamedTuple):
    """One share of the nodes' in-edges, and one of the in-edges of those edges' sources. Each is (index, count)."""

    inner: tuple[int, int]
    outer: tuple[int, int]


@dataclass
class WalkCutter:
    """Lists the pieces for some nodes, and builds their blocks. On several hosts, both are collective."""

    graph: ShardedGraph
    ntype: str
    nodes: np.ndarray
    fanouts: Sequence[Fanout]
    needs: Needs

    def list_pieces(self, max_edges: int, in_step: bool) -> list[WalkPiece]:
        """Returns pieces of about `max_edges` in each block. With `in_step`, every rank gets the same list."""

        def count_shares(block: Graph, wanted: Mapping[str, np.ndarray] | None) -> int:
            degrees = ((key[2], edges.counts.double().numpy()) for key, edges in block.relations.items())
            total = sum(float(counts.sum() if wanted is None else counts[wanted[to]].sum()) for to, counts in degrees)
            count = max(1, math.ceil(total / max_edges))
            return self.graph.ranks.main.max(count) if in_step else count

        num_inner = count_shares(self._build_inner(_NO_EDGES)[0], None)
        pieces = []
        for index in range(num_inner):
            inner, middle = self._build_inner((index, num_inner))
            wanted = _flag_sources(inner)
            num_outer = count_shares(self._build_block(middle, 1, _NO_EDGES, wanted)[0], wanted)
            pieces += [WalkPiece((index, num_inner), (outer, num_outer)) for outer in range(num_outer)]
        return pieces

    def build_blocks(self, piece: WalkPiece) -> tuple[list[Graph], Frontier]:
        """Returns a piece's blocks, outermost first, and the first block's sources."""
        inner, middle = self._build_inner(piece.inner)
        outer, sources = self._build_block(middle, 1, piece.outer, _flag_sources(inner))
        return [outer, replace(inner, num_dst={self.ntype: len(self.nodes)})], sources

    def _build_inner(self, share: tuple[int, int]) -> tuple[Graph, Frontier]:
        return self._build_block({self.ntype: self.nodes}, 0, share, None)

    def _build_block(
        self, frontier: Frontier, hop: int, share: tuple[int, int], wanted: Mapping[str, np.ndarray] | None
    ) -> tuple[Graph, Frontier]:
        index, count = share
        channel = self.graph.ranks.main
        edges = ShareSampler(self.graph, channel, data=self.needs.edge_data, index=index, count=count, wanted=wanted)
        return BlockSampler(edges, self.needs).sample_block(frontier, self.fanouts[hop], key=0, distinct=True)


def _flag_sources(block: Graph) -> dict[str, np.ndarray]:
    """Flags the rows that send along some edge. The others, among which a hub may be, lie inside no walk."""
    flags = {ntype: np.zeros(count, bool) for ntype, count in block.num_src.items()}
    for (src_type, _, _), edges in block.relations.items():
        flags[src_type][edges.sources.numpy()] = True
    return flags
