"""A seeded synthetic graph, written a few communities at a time. Memory grows with nodes, not edges.

Nodes are ranked by expected degree, which follows a power law, and dealt out to communities in turn. Ids are
a shuffle of the ranks. A node's label is its community's topic, plus one for a marked quarter of the nodes.
The mark shows clearly in the node's own features and nowhere else. The topic shows so faintly that it takes
the neighbours' features to tell. So neither features nor edges alone give the label.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field, model_validator

from partition.arrays import to_arrow
from partition.errors import DataError
from partition.files.location import Location
from partition.section import Section
from partition.store.publish import Publication

_COMMUNITY_SIZE = 1224
_SHARE_BETWEEN = 0.15  # the share of edges that join two communities
_EXPONENT = 0.72  # expected degree falls as rank ** -_EXPONENT
_HUB_WEIGHT = 24.0  # caps the power law, in units of sqrt(edges); the largest degree comes to about 1.7
_SHARE_MARKED = 0.25
_TOPIC_SIGNAL = 1.0
_MARK_SIGNAL = 5.0  # lengths, against unit noise in each feature
_ROW_GROUP_VALUES = 1 << 22


class GraphShape(Section):
    """The size of a synthetic graph."""

    nodes: int = Field(default=10_000, ge=2, lt=2**31)
    """How many nodes a generated graph has."""
    edges: int | None = Field(default=None, ge=0)
    """How many undirected edges it has. Unset, ten for each node."""
    features: int = Field(default=32, ge=2, le=65_536)
    """How many features each of its nodes has."""
    classes: int = Field(default=8, ge=2, le=65_536)
    """How many classes its labels have."""

    @model_validator(mode="after")
    def _check_possible(self) -> Self:
        most = self.nodes * (self.nodes - 1) // 4
        if self.edges is not None and self.edges > most:
            raise ValueError(f"edges={self.edges} is too dense: {self.nodes} nodes take at most {most}")
        if self.classes > self.nodes:
            raise ValueError(f"classes={self.classes} is more than nodes={self.nodes}")
        return self


class _Generator:
    """Draws the nodes and the edges, each from a random stream of its own."""

    def __init__(self, shape: GraphShape, seed: int) -> None:
        self.shape = shape
        self.seed = seed
        nodes = shape.nodes
        self.edges = min(10 * nodes, nodes * (nodes - 1) // 8) if shape.edges is None else shape.edges
        community_size = max(_COMMUNITY_SIZE, 8 * self.edges // nodes)
        self.communities = max(shape.classes, nodes // community_size)
        self.ids = np.random.default_rng([seed, 0]).permutation(nodes)
        least_degree = max(2 * self.edges / nodes, 1) * (1 - _EXPONENT)
        # Shifting the ranks caps the largest degree.
        self.shift = min(1.0, (least_degree / (_HUB_WEIGHT * max(self.edges, 1) ** 0.5)) ** (1 / _EXPONENT))

    def make_node_tables(self) -> Iterator[pa.Table]:
        shape = self.shape
        rng = np.random.default_rng([self.seed, 1])
        ranks = np.empty_like(self.ids)
        ranks[self.ids] = np.arange(shape.nodes)
        directions = rng.standard_normal((shape.classes, shape.features - 1), np.float32)
        directions -= directions.mean(0)
        directions *= _TOPIC_SIGNAL / np.linalg.norm(directions, axis=1).mean()
        step = max(_ROW_GROUP_VALUES // shape.features, 1)
        for first in range(0, shape.nodes, step):
            topics = ranks[first : first + step] % self.communities % shape.classes
            marked = rng.random(len(topics)) < _SHARE_MARKED
            features = rng.standard_normal((len(topics), shape.features), np.float32)
            features[:, 0] += _MARK_SIGNAL * (marked - _SHARE_MARKED)
            features[:, 1:] += directions[topics]
            yield pa.table(
                {
                    "id": np.arange(first, first + len(topics)),
                    "feat": to_arrow(features),
                    "label": (topics + marked) % shape.classes,
                    "split": rng.choice(["train", "val", "test"], len(topics), p=[0.1, 0.1, 0.8]),
                }
            )

    def make_edge_tables(self) -> Iterator[pa.Table]:
        rng = np.random.default_rng([self.seed, 2])
        step = max(_ROW_GROUP_VALUES * self.communities // max(self.edges, 1), 1)
        for first in range(0, self.communities, step):
            group = range(first, min(first + step, self.communities))
            pairs = rng.permutation(np.concatenate([self._draw_community_edges(rng, community) for community in group]))
            u, v = self.ids[pairs // self.shape.nodes], self.ids[pairs % self.shape.nodes]
            yield pa.table({"src": np.minimum(u, v), "dst": np.maximum(u, v)})

    def _draw_ranks(self, rng: np.random.Generator, count: int, among: int) -> np.ndarray:
        """Draws `count` ranks below `among`, by inverting the power law's distribution function."""
        low, high = self.shift ** (1 - _EXPONENT), (1 + self.shift) ** (1 - _EXPONENT)
        share = rng.uniform(low, high, count) ** (1 / (1 - _EXPONENT)) - self.shift
        return np.clip((share * among).astype(np.int64), 0, among - 1)

    def _draw_community_edges(self, rng: np.random.Generator, community: int) -> np.ndarray:
        """Draws this community's share of the edges, as distinct pairs of ranks packed into integers."""
        num_nodes = self.shape.nodes
        stride = self.communities
        size = len(range(community, num_nodes, stride))
        nodes_before = community * (num_nodes // stride) + min(community, num_nodes % stride)
        num_edges = self.edges * (nodes_before + size) // num_nodes - self.edges * nodes_before // num_nodes
        num_inside = min(round(num_edges * (1 - _SHARE_BETWEEN)), size * (size - 1) // 4)

        def draw_distinct(count: int, within: bool) -> np.ndarray:
            pairs = np.empty(0, np.int64)
            for _ in range(1000):
                if len(pairs) >= count:
                    return rng.permutation(pairs)[:count]
                num_draws = (count - len(pairs)) * (1 if within else 2) + count // 4 + 64
                u = community + stride * self._draw_ranks(rng, num_draws, size)
                if within:
                    v = community + stride * self._draw_ranks(rng, num_draws, size)
                    keep = u != v
                else:
                    # Parity gives each pair to just one of its two communities, so none is listed twice.
                    v = self._draw_ranks(rng, num_draws, num_nodes)
                    keep = (v % stride != community) & ((u < v) == ((u + v) % 2 == 1))
                packed = np.minimum(u, v) * num_nodes + np.maximum(u, v)
                pairs = np.sort(np.concatenate([pairs, packed[keep]]))
                pairs = pairs[np.diff(pairs, prepend=-1) != 0]
            raise DataError(f"edges={self.edges} is too dense for {num_nodes} nodes in {stride} communities")

        return np.concatenate(
            [draw_distinct(num_inside, within=True), draw_distinct(num_edges - num_inside, within=False)]
        )


def generate(shape: GraphShape, out: str, seed: int = 0, overwrite: bool = False) -> dict[str, int]:
    """Writes a synthetic graph as nodes.parquet and edges.parquet, and returns its counts.

    Args:
        shape: The graph's size. Each undirected edge is listed once, and there are no loops.
        out: The folder or URL to write.
        seed: Decides the whole graph.
        overwrite: Whether to replace tables that an earlier call wrote there.
    """
    publication = Publication(Location.of(out), "tables", overwrite)
    publication.check()
    generator = _Generator(shape, seed)
    streams = {"nodes.parquet": generator.make_node_tables(), "edges.parquet": generator.make_edge_tables()}
    counts = {
        **shape.model_dump(),
        "edges": generator.edges,
        "communities": generator.communities,
        "seed": seed,
    }
    with publication.writing(list(streams)):
        for name, tables in streams.items():
            first = next(tables)
            with (
                publication.staged(name).create() as sink,
                pq.ParquetWriter(sink, first.schema, compression="zstd", use_dictionary=["split"]) as writer,
            ):
                writer.write_table(first)
                for table in tables:
                    writer.write_table(table)
        publication.commit({**counts, "files": list(streams)})
    return counts
