"""Grows blocks around seeds, hop by hop. Every destination, seeds included, is drawn afresh at each hop.

Where seeds must not share their neighbours, a row is a copy of a node: `context << 32 | node`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from partition.mixing import random_key
from partition.store.manifest import relation_column
from sampling.data.shards import EMPTY
from sampling.kernels import relabel
from sampling.neighbors.draws import ALL, EdgeRequest, EdgeSampler, SampledEdges
from sampling.neighbors.filters import Subgraph
from sampling.neighbors.needs import Needs
from sampling.spans import expand_spans, span_lengths
from unified import Adjacency, Graph
from unified.graph.segments import Segments

Fanout = int | Sequence[int]
"""For one hop: the same for all relations, or a number for each."""
Frontier = dict[str, np.ndarray]

NODE_BITS = 0xFFFFFFFF


@dataclass(frozen=True)
class BlockSampler:
    """Every method is collective."""

    edge_sampler: EdgeSampler
    needs: Needs
    copies: bool = False
    tags: np.ndarray | None = None
    """Each context's tag. By default, the context itself."""

    def expand(self, frontier: Frontier, fanouts: Sequence[Fanout], key: int = 0) -> tuple[list[Graph], Frontier]:
        """The blocks around these distinct rows, outermost first, and that one's sources. Fanouts go outwards."""
        edge_sampler, blocks = self.edge_sampler, list[Graph]()
        in_place = self.needs.in_place and not (
            (self.needs.source_degrees or self.needs.out_degrees) and edge_sampler.edge_filter.alter_degrees
        )
        for hop, fanout in enumerate(fanouts):
            block, frontier = self.sample_block(
                frontier, fanout, random_key(key, hop), hop < len(fanouts) - 1 or not in_place
            )
            blocks.insert(0, block)
            if hop < len(fanouts) - 1 and all(rest == ALL for rest in fanouts[hop:]):
                grew = block.num_src != block.num_dst
                if not (
                    edge_sampler.channel.any(grew) if edge_sampler.graph.is_multi_host else grew
                ):  # The rest would be the same.
                    return [block] * (len(fanouts) - len(blocks)) + blocks, frontier
        return blocks, frontier

    def sample_temporal_blocks(
        self, seeds: Frontier, times: Frontier, fanouts: Sequence[Fanout], key: int
    ) -> tuple[list[Graph], Frontier]:
        """Blocks that hold nothing later than a seed's time. Seeds of one time share their copies."""
        tags = np.unique(np.concatenate(list(times.values())))
        rows = {kind: np.searchsorted(tags, times[kind]) << 32 | nodes for kind, nodes in seeds.items()}
        edge_sampler = replace(self.edge_sampler, edge_filter=replace(self.edge_sampler.edge_filter, timed=True))
        blocks, sources = replace(self, edge_sampler=edge_sampler, copies=True, tags=tags).expand(rows, fanouts, key)
        return blocks, _nodes(sources)

    def sample_shadow_blocks(
        self, seeds: Frontier, subgraph: Sequence[Fanout], fanouts: Sequence[Fanout], key: int
    ) -> tuple[list[Graph], Frontier]:
        """Blocks inside the subgraph that each seed's own sample, with the fanouts `subgraph`, induces."""
        edge_sampler, graph = self.edge_sampler, self.edge_sampler.graph
        roots = {kind: (graph.type_offsets[kind] + nodes) << 32 | nodes for kind, nodes in seeds.items()}
        reached = BlockSampler(replace(edge_sampler, data=()), Needs(), copies=True).expand(roots, subgraph, key)[1]
        united = edge_sampler.channel.union if graph.is_multi_host else np.sort
        edge_filter = replace(
            edge_sampler.edge_filter,
            subgraph=Subgraph({kind: united(reached.get(kind, EMPTY)) for kind in graph.ntypes}),
        )
        blocks, sources = replace(
            self, edge_sampler=replace(edge_sampler, edge_filter=edge_filter), copies=True
        ).expand(roots, fanouts)
        return blocks, _nodes(sources)

    def build_graph_batch(self, runs: Mapping[str, np.ndarray]) -> tuple[Graph, Frontier]:
        """A batch of whole graphs, given each one's run of nodes of each type."""
        block, nodes = self.sample_block({kind: expand_spans(own) for kind, own in runs.items()}, ALL, 0, True)
        relations = {key: replace(edges, inverse_probability=None) for key, edges in block.relations.items()}
        batch = {kind: Segments(torch.from_numpy(span_lengths(own))) for kind, own in runs.items()}
        return replace(block, relations=relations, batch=batch), nodes

    def sample_block(self, frontier: Frontier, fanout: Fanout, key: int, distinct: bool) -> tuple[Graph, Frontier]:
        """One block, and its sources. Unless they must be `distinct`, every edge has a source of its own."""
        graph, manifest = self.edge_sampler.graph, self.edge_sampler.graph.manifest
        frontier = {kind: frontier.get(kind, EMPTY) for kind in graph.ntypes}
        asks = []
        for index, relation in enumerate(manifest.relations):
            stream = graph.ntypes.index(relation.src_type) if self.edge_sampler.by_source else index
            count = fanout if isinstance(fanout, int) else fanout[index]
            asks.append(self._ask(index, frontier[relation.dst_type], count, random_key(key, stream)))
        draws = self.edge_sampler.draw(asks)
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

    def _ask(self, relation: int, rows: np.ndarray, fanout: int, key: int = 0) -> EdgeRequest:
        if not self.copies:
            return EdgeRequest(relation, rows, fanout, key)
        return EdgeRequest(
            relation, rows & NODE_BITS, fanout, key, rows >> 32 if self.tags is None else self.tags[rows >> 32]
        )

    def _read(self, kind: str, name: str, rows: np.ndarray) -> np.ndarray:
        graph = self.edge_sampler.graph
        return graph.read(
            graph.node_column(kind, name), rows & NODE_BITS if self.copies else rows, self.edge_sampler.channel
        )

    def _read_degrees(self, indices: Sequence[int], rows: Frontier) -> dict[int, dict[str, np.ndarray]]:
        """Returns what `Draw.nodes` would, for these relations and the rows of the type that each leads into."""
        relations = self.edge_sampler.graph.manifest.relations
        if self.edge_sampler.edge_filter.alter_degrees:
            draws = self.edge_sampler.draw([self._ask(index, rows[relations[index].dst_type], 0) for index in indices])
            return {index: draw.nodes for index, draw in zip(indices, draws, strict=True)}
        degrees = {}
        for index in indices:
            ntype = relations[index].dst_type
            degrees[index] = {"degree": self._read(ntype, relation_column("in_degree", index), rows[ntype])}
            if relations[index].self_loops:
                degrees[index]["looped"] = self._read(ntype, relation_column("looped", index), rows[ntype])
        return degrees


def _adjacency(
    draw: SampledEdges, places: np.ndarray, num_src: int, degrees: dict[str, np.ndarray] | None
) -> Adjacency:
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
