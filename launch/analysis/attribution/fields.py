"""Reads the receptive field of one node or, where that is past a limit, a sample of it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from launch.analysis.attribution.examples import Example, Node
from launch.errors import ConfigError
from launch.inference.trained import TrainedModel
from sampling.data.shards import ShardedGraph
from sampling.neighbors.blocks import BlockSampler, Fanout, Frontier
from sampling.neighbors.draws import ALL, EdgeRequest, EdgeSampler, SampledEdges
from sampling.samplers.base import fanouts_by_block
from unified import Graph

EVENT_TIME = "event_time"
"""A column of a block's edges: each one's ordered time."""

_VALUES_FOR_A_MESSAGE = 50  # Against the limit, this many feature values count as one message.
_ANY_NUMBER = 2**31 - 1  # As a fanout it takes all. With ALL, a block might be repeated, and so go uncounted.


@dataclass
class ReceptiveField:
    """All that one embedding is computed from."""

    view: ShardedGraph
    """The graph that carries messages."""
    blocks: list[Graph]
    nodes: Frontier
    """The sources of the first block. The rows of every other block are a leading part of them."""
    seed: Node | None
    """None stands for a whole graph of a set."""
    latest: int | None = None
    """The latest ordered time that the seed sees."""
    fanout: int | None = None
    """In a sample, the fewest in-edges of a relation that a node was cut down to."""


class _TooLarge(Exception):
    pass


@dataclass
class _Allowance:
    """What is left for the hops that are still to be drawn."""

    messages: int = 0
    hops: int = 0
    may_sample: bool = False
    least_fanout: int | None = None

    def choose_fanout(self, counts: np.ndarray) -> int:
        """Returns the most edges that each node may have in a relation, given how many they all have.

        In a sample, a hop's share is what it would take if every later hop grew by the same factor. So a narrow hop
        is taken whole, and leaves the more to those behind it.
        """
        share = float(self.messages)
        num_reached = np.count_nonzero(counts)
        if self.may_sample and 0 < num_reached <= self.messages:
            share = num_reached * (self.messages / num_reached) ** (1 / max(self.hops, 1))

        fanout = _ANY_NUMBER
        if counts.sum() > share:
            if not self.may_sample:
                raise _TooLarge
            fanout = bisect_right(range(1, counts.max()), share, key=lambda most: np.minimum(counts, most).sum())
            self.least_fanout = fanout if self.least_fanout is None else min(fanout, self.least_fanout)
        self.messages -= int(np.minimum(counts, fanout).sum())
        self.hops -= 1
        return fanout


@dataclass(frozen=True)
class _BoundedEdgeSampler(EdgeSampler):
    """Counts a hop's edges before it reads any. It also notes their times, where those tell edges apart."""

    allowance: _Allowance = field(default_factory=_Allowance)

    def draw(self, requests: Sequence[EdgeRequest], are_local: bool = False) -> list[SampledEdges]:
        edgeless = super().draw([request._replace(fanout=0) for request in requests], are_local)
        if not any(request.fanout for request in requests):
            return edgeless

        wanted = [_ANY_NUMBER if request.fanout == ALL else request.fanout for request in requests]
        counts = [draw.nodes["count"].astype(np.int64).clip(max=n) for draw, n in zip(edgeless, wanted, strict=True)]
        fanout = self.allowance.choose_fanout(np.concatenate(counts))
        bounded = [request._replace(fanout=min(n, fanout)) for request, n in zip(requests, wanted, strict=True)]
        if not self.edge_filter.timed:
            return super().draw(bounded, are_local)

        draws = EdgeSampler.draw(replace(self, data=(*self.data, "time")), bounded, are_local)
        for request, draw in zip(requests, draws, strict=True):
            times = draw.edges["time"] if "time" in self.data else draw.edges.pop("time")
            if _keeps_own_times(self.graph, request.relation):
                draw.edges[EVENT_TIME] = times
        return draws


def _keeps_own_times(graph: ShardedGraph, index: int) -> bool:
    """In a view by time, an edge has the later of its own time and its source's."""
    relation = graph.manifest.relations[index]
    ends = (graph.manifest.node_type(ntype) for ntype in (relation.src_type, relation.dst_type))
    return "time" in relation.columns and not any("time" in nodes.columns for nodes in ends)


def load_fields(trained: TrainedModel, example: Example, max_messages: int) -> list[ReceptiveField]:
    """Returns the field of each of the example's seeds, or that of its graph."""
    if example.graph is not None:
        return [_load_whole_graph(trained, example.graph, None, max_messages)]

    fields = []
    for ntype, node in example.seeds:
        graph, latest = trained.find_node_view(ntype, node, example.time)
        if not trained.traits.needs_whole_graphs:
            fields.append(_load_blocks(trained, graph, (ntype, node), latest, max_messages))
            continue
        number = graph.node_column(ntype, "graph").take(np.array([node]))[0] if graph.manifest.graphs else 0
        fields.append(_load_whole_graph(trained, int(number), (ntype, node), max_messages))
    return fields


def _load_blocks(
    trained: TrainedModel, graph: ShardedGraph, seed: Node, latest: int | None, max_messages: int
) -> ReceptiveField:
    ntype, node = seed
    seeds = {ntype: np.array([node])}
    fanouts = fanouts_by_block(list(map(_spell_out, trained.fanouts)), trained.traits.hops)

    def sample(allowance: _Allowance) -> ReceptiveField:
        sampler = _build_sampler(trained, graph, allowance)
        if latest is None:
            blocks, nodes = sampler.expand(seeds, fanouts)
        else:
            blocks, nodes = sampler.sample_temporal_blocks(seeds, {ntype: np.array([latest])}, fanouts, key=0)
        return ReceptiveField(graph, blocks, nodes, seed, latest, allowance.least_fanout)

    num_hops = sum(trained.traits.hops)
    try:
        whole = sample(_Allowance(max_messages, num_hops))
        _check_values(trained, {name: len(nodes) for name, nodes in whole.nodes.items()}, max_messages)
    except _TooLarge:
        widest = max(column.shape[0] for column in trained.features.values())
        num_messages = max_messages * _VALUES_FOR_A_MESSAGE // max(widest, _VALUES_FOR_A_MESSAGE)
        return sample(_Allowance(num_messages, num_hops, may_sample=True))
    return whole


def _load_whole_graph(trained: TrainedModel, number: int, seed: Node | None, max_messages: int) -> ReceptiveField:
    graph = trained.graph
    spans = graph.graph_spans_by_type(np.array([number]))
    allowance = _Allowance(max_messages // max(sum(trained.traits.hops), 1))
    try:
        _check_values(trained, {ntype: int(np.diff(span).sum()) for ntype, span in spans.items()}, max_messages)
        block, nodes = _build_sampler(trained, graph, allowance).build_graph_batch(spans)
    except _TooLarge:
        raise ConfigError(
            f"{trained.traits.name} takes a graph whole, and this one is past explain.messages={max_messages}; "
            "raise that if you have the memory"
        ) from None
    return ReceptiveField(graph, [block], nodes, seed)


def _build_sampler(trained: TrainedModel, graph: ShardedGraph, allowance: _Allowance) -> BlockSampler:
    needs = trained.traits.needs.copied()
    return BlockSampler(_BoundedEdgeSampler(graph, graph.ranks.main, data=needs.edge_data, allowance=allowance), needs)


def _check_values(trained: TrainedModel, num_nodes: dict[str, int], max_messages: int) -> None:
    num_values = sum(count * trained.features[ntype].shape[0] for ntype, count in num_nodes.items())
    if num_values > _VALUES_FOR_A_MESSAGE * max_messages:
        raise _TooLarge


def _spell_out(fanout: Fanout) -> Fanout:
    if isinstance(fanout, int):
        return _ANY_NUMBER if fanout == ALL else fanout
    return tuple(_ANY_NUMBER if count == ALL else count for count in fanout)
