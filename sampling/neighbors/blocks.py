"""Grows blocks around seeds, hop by hop. Every destination, seeds included, is drawn afresh at each hop.

Where seeds must not share their neighbours, a row is a copy of a node: `context << 32 | node`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from partition.mixing import random_key
from partition.store.manifest import relation_column
from sampling.data.shards import NONE
from sampling.kernels import relabel
from sampling.neighbors.draws import ALL, Ask, Draw, Drawer, Scope
from sampling.neighbors.needs import Needs
from sampling.runs import lengths_of, members_of
from unified import Adjacency, Graph
from unified.graph.segments import Segments

Fanout = int | Sequence[int]
"""For one hop: the same for all relations, or a number for each."""
Frontier = dict[str, np.ndarray]

NODE_BITS = 0xFFFFFFFF


@dataclass(frozen=True)
class BlockSampler:
    """Every method is collective."""

    drawer: Drawer
    needs: Needs
    copies: bool = False
    tags: np.ndarray | None = None
    """Each context's tag. By default, the context itself."""

    def expand(self, frontier: Frontier, fanouts: Sequence[Fanout], key: int = 0) -> tuple[list[Graph], Frontier]:
        """The blocks around these distinct rows, outermost first, and that one's sources. Fanouts go outwards."""
        drawer, blocks = self.drawer, list[Graph]()
        in_place = self.needs.in_place and not (
            (self.needs.source_degrees or self.needs.out_degrees) and drawer.limits.alter_degrees
        )
        for hop, fanout in enumerate(fanouts):
            block, frontier = self.hop(frontier, fanout, random_key(key, hop), hop < len(fanouts) - 1 or not in_place)
            blocks.insert(0, block)
            if hop < len(fanouts) - 1 and all(rest == ALL for rest in fanouts[hop:]):
                grew = block.num_src != block.num_dst
                if not (drawer.channel.any(grew) if drawer.graph.spans_hosts else grew):  # The rest would be the same.
                    return [block] * (len(fanouts) - len(blocks)) + blocks, frontier
        return blocks, frontier

    def in_time(
        self, seeds: Frontier, times: Frontier, fanouts: Sequence[Fanout], key: int
    ) -> tuple[list[Graph], Frontier]:
        """Blocks that hold nothing later than a seed's time. Seeds of one time share their copies."""
        tags = np.unique(np.concatenate(list(times.values())))
        rows = {kind: np.searchsorted(tags, times[kind]) << 32 | nodes for kind, nodes in seeds.items()}
        drawer = replace(self.drawer, limits=replace(self.drawer.limits, timed=True))
        blocks, sources = replace(self, drawer=drawer, copies=True, tags=tags).expand(rows, fanouts, key)
        return blocks, _nodes(sources)

    def shadows(
        self, seeds: Frontier, scope: Sequence[Fanout], fanouts: Sequence[Fanout], key: int
    ) -> tuple[list[Graph], Frontier]:
        """Blocks inside the subgraph that each seed's own sample, with the fanouts `scope`, induces."""
        drawer, graph = self.drawer, self.drawer.graph
        roots = {kind: (graph.first_of[kind] + nodes) << 32 | nodes for kind, nodes in seeds.items()}
        reached = BlockSampler(replace(drawer, data=()), Needs(), copies=True).expand(roots, scope, key)[1]
        united = drawer.channel.union if graph.spans_hosts else np.sort
        limits = replace(drawer.limits, scope=Scope({kind: united(reached.get(kind, NONE)) for kind in graph.kinds}))
        blocks, sources = replace(self, drawer=replace(drawer, limits=limits), copies=True).expand(roots, fanouts)
        return blocks, _nodes(sources)

    def whole(self, runs: Mapping[str, np.ndarray]) -> tuple[Graph, Frontier]:
        """A batch of whole graphs, given each one's run of nodes of each type."""
        block, nodes = self.hop({kind: members_of(own) for kind, own in runs.items()}, ALL, 0, True)
        relations = {key: replace(edges, inverse_probability=None) for key, edges in block.relations.items()}
        batch = {kind: Segments(torch.from_numpy(lengths_of(own))) for kind, own in runs.items()}
        return replace(block, relations=relations, batch=batch), nodes

    def hop(self, frontier: Frontier, fanout: Fanout, key: int, distinct: bool) -> tuple[Graph, Frontier]:
        """One block, and its sources. Unless they must be `distinct`, every edge has a source of its own."""
        graph, manifest = self.drawer.graph, self.drawer.graph.manifest
        frontier = {kind: frontier.get(kind, NONE) for kind in graph.kinds}
        asks = []
        for index, relation in enumerate(manifest.relations):
            stream = graph.kinds.index(relation.src_type) if self.drawer.by_source else index
            count = fanout if isinstance(fanout, int) else fanout[index]
            asks.append(self._ask(index, frontier[relation.dst_type], count, random_key(key, stream)))
        draws = self.drawer.draw(asks)
        for relation, draw in zip(manifest.relations, draws if self.copies else [], strict=False):
            contexts = frontier[relation.dst_type] & ~NODE_BITS
            draw.edges["src"] = contexts.repeat(np.diff(draw.offsets)) | draw.edges["src"]
        sources: Frontier = {}
        places: dict[int, np.ndarray] = {}
        for kind, own in frontier.items():
            indices = [index for index, relation in enumerate(manifest.relations) if relation.src_type == kind]
            runs = [own, *(draws[index].edges.pop("src") for index in indices)]
            nodes = np.concatenate(runs)
            sources[kind], rows = relabel(nodes) if distinct else (nodes, np.arange(len(nodes)))
            places |= zip(indices, np.split(rows, np.cumsum([len(run) for run in runs])[:-1])[1:], strict=True)
        within_one_type = [i for i, relation in enumerate(manifest.relations) if relation.src_type == relation.dst_type]
        degrees = self._read_degrees(within_one_type, sources) if self.needs.source_degrees else {}
        relations = {
            relation.key: _adjacency(draws[i], places[i], len(sources[relation.src_type]), degrees.get(i))
            for i, relation in enumerate(manifest.relations)
        }
        if self.needs.out_degrees:
            in_degrees = self._read_degrees(range(len(manifest.relations)), sources)
            for index, edges in enumerate(relations.values()):
                transpose = manifest.transpose_of(index)
                assert transpose is not None
                about = in_degrees[transpose]
                edges.out_degree = torch.from_numpy(about["degree" if "degree" in about else "count"])
        num_src, num_dst = ({kind: len(nodes) for kind, nodes in side.items()} for side in (sources, frontier))
        block = Graph(num_src, num_dst, relations, undirected=manifest.undirected)
        if self.needs.positions:
            block.pos = torch.from_numpy(self._read(block.ntype, "pos", sources[block.ntype]))
        return block, sources

    def _ask(self, relation: int, rows: np.ndarray, fanout: int, key: int = 0) -> Ask:
        if not self.copies:
            return Ask(relation, rows, fanout, key)
        return Ask(relation, rows & NODE_BITS, fanout, key, rows >> 32 if self.tags is None else self.tags[rows >> 32])

    def _read(self, kind: str, name: str, rows: np.ndarray) -> np.ndarray:
        graph = self.drawer.graph
        return graph.read(graph.node_column(kind, name), rows & NODE_BITS if self.copies else rows, self.drawer.channel)

    def _read_degrees(self, indices: Sequence[int], rows: Frontier) -> dict[int, dict[str, np.ndarray]]:
        """Returns what `Draw.nodes` would, for these relations and the rows of the type that each leads into."""
        relations = self.drawer.graph.manifest.relations
        if self.drawer.limits.alter_degrees:
            draws = self.drawer.draw([self._ask(index, rows[relations[index].dst_type], 0) for index in indices])
            return {index: draw.nodes for index, draw in zip(indices, draws, strict=True)}
        degrees = {}
        for index in indices:
            ntype = relations[index].dst_type
            degrees[index] = {"degree": self._read(ntype, relation_column("in_degree", index), rows[ntype])}
            if relations[index].self_loops:
                degrees[index]["looped"] = self._read(ntype, relation_column("looped", index), rows[ntype])
        return degrees


def _adjacency(draw: Draw, places: np.ndarray, num_src: int, degrees: dict[str, np.ndarray] | None) -> Adjacency:
    about, data = degrees or draw.nodes, {name: torch.from_numpy(values) for name, values in draw.edges.items()}
    degree = about["degree" if "degree" in about else "count"]
    return Adjacency(
        offsets=torch.from_numpy(draw.offsets),
        sources=torch.from_numpy(places),
        num_src=num_src,
        in_degree=torch.from_numpy(degree),
        looped=torch.from_numpy(about["looped"] > 0 if "looped" in about else np.zeros(len(degree), bool)),
        inverse_probability=torch.from_numpy(draw.nodes["inverse_probability"]),
        edge_inverse_probability=data.pop("inverse_probability", None),
        totals=torch.from_numpy(draw.nodes["count"]),
        data=data,
    )


def _nodes(rows: Frontier) -> Frontier:
    return {kind: copies & NODE_BITS for kind, copies in rows.items()}
