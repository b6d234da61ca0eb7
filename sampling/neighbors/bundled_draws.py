"""Draws nodes' in-edges in all relations at once. The draws are those that `EdgeSampler` makes relation by relation."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from partition.mixing import fold_substreams
from sampling.distributed.route import NeighborLists, request_neighbor_lists
from sampling.kernels import count_up_to, find_spans_in
from sampling.neighbors.draws import ALL, EdgeSampler, draw_without_replacement, tag_streams
from sampling.neighbors.lookup import narrow_spans
from sampling.spans import expand_ranges, expand_spans, offsets_of, segment_sums, span_lengths, stable_order


class SampledLists(NamedTuple):
    """The drawn edges of every (relation, node) that has any to draw from."""

    lists: dict[str, np.ndarray]
    """A row for each list: its `relation`, its node's `row` in the request, how many edges it has `taken`, and the
    columns of `SampledEdges.nodes`."""
    edges: dict[str, np.ndarray]
    """A row for each edge, list after list: `src`, which is numbered within its type, and the edge data."""


@dataclass(frozen=True)
class BundledEdgeSampler:
    """Does the work of an `EdgeSampler` for which `can_draw` holds, in time that follows the lists and the edges."""

    settings: EdgeSampler

    @cached_property
    def _carried(self) -> list[str]:
        return [name for name in self.settings.data if self.settings.graph.stack.has_anywhere(name)]

    @cached_property
    def _removed(self) -> np.ndarray:
        return self.settings.graph.stack.stack_edges(self.settings.edge_filter.removed)

    def can_draw(self) -> bool:
        """Tells whether the store has many relations, the draws are uniform, and all edges carry the same columns."""
        settings = self.settings
        graph = settings.graph
        if graph.lists_by_node is None or graph.is_extended or type(settings) is not EdgeSampler:
            return False
        if settings.by_source or settings.edge_filter.subgraph is not None:
            return False
        if settings.edge_filter.timed and settings.edge_filter.removed:
            return False
        if settings.weighted and graph.stack.has_anywhere("weight"):
            return False
        return all(map(graph.stack.has_everywhere, self._carried))

    def draw(
        self, nodes: np.ndarray, tags: np.ndarray | None, fanouts: np.ndarray, key: int, are_local: bool
    ) -> SampledLists:
        """Returns the lists of some homogeneous nodes, by relation and then by row. Collective, as `EdgeSampler.draw`.

        `fanouts` has a number for each relation, and `key` is the one from which the relations' own keys follow.
        """
        graph = self.settings.graph
        if are_local or graph.has_all_edges or not graph.is_multi_host:
            rows, relations, lists = self._find_lists(nodes)
            order = stable_order(relations, len(fanouts))
            return self._draw_local(nodes, tags, rows[order], relations[order], lists[order], fanouts, key)
        lists_by_row, edges = self._ask_owners(nodes, tags, fanouts, key)
        order = stable_order(lists_by_row["relation"], len(fanouts))
        taken = lists_by_row["taken"]
        edge_order = expand_ranges(offsets_of(taken)[order], taken[order])
        return SampledLists(
            {name: values[order] for name, values in lists_by_row.items()},
            {name: values[edge_order] for name, values in edges.items()},
        )

    def _find_lists(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns, for each list of some local nodes, its node's row, its relation and its stacked number."""
        index = self.settings.graph.lists_by_node
        assert index is not None
        counts, relations, lists = index.find(nodes)
        return np.arange(len(nodes)).repeat(counts), relations, lists

    def _ask_owners(self, nodes: np.ndarray, tags: np.ndarray | None, fanouts: np.ndarray, key: int) -> SampledLists:
        """Has each node's host draw for it, in one round trip. The lists come back in the order of the nodes."""
        graph = self.settings.graph
        answers: list[NeighborLists] = []

        def answer(index: int, asked: np.ndarray) -> NeighborLists:
            if not answers:
                asked_nodes, *asked_tags = np.ascontiguousarray(asked.T)
                found = self._find_lists(asked_nodes)
                lists, edges = self._draw_local(asked_nodes, next(iter(asked_tags), None), *found, fanouts, key)
                list_offsets = offsets_of(np.bincount(lists.pop("row"), minlength=len(asked)))
                answers.append((list_offsets, lists, {}))
                answers.append((offsets_of(lists["taken"])[list_offsets], edges, {}))
            return answers[index]

        rows = nodes[:, None] if tags is None else np.stack([nodes, tags], 1)
        request = rows, graph.peers_of_homogeneous(nodes)
        # A node has any number of lists and any number of edges, so the same nodes are asked about twice.
        (list_offsets, lists, _), (_, edges, _) = request_neighbor_lists([request] * 2, answer, self.settings.channel)
        return SampledLists(lists | {"row": np.arange(len(nodes)).repeat(np.diff(list_offsets))}, edges)

    def _draw_local(
        self,
        nodes: np.ndarray,
        tags: np.ndarray | None,
        rows: np.ndarray,
        relations: np.ndarray,
        lists: np.ndarray,
        fanouts: np.ndarray,
        key: int,
    ) -> SampledLists:
        """Draws from some local lists, in their order. `rows` says whose each is, among the nodes and their tags."""
        stack = self.settings.graph.stack
        edge_filter = self.settings.edge_filter

        # Find each list's visible edges, and drop the lists that have none.
        spans = stack.read_spans(relations, lists)
        if edge_filter.timed:
            assert tags is not None
            times = stack.edge_column("time").starts(spans)
            spans[:, 1] = spans[:, 0] + count_up_to(times, spans, tags[rows], tags[:0])
        removed_spans = find_spans_in(self._removed, spans) if len(self._removed) else None
        num_visible = span_lengths(spans if removed_spans is None else spans - removed_spans)
        if not num_visible.all():
            kept = np.flatnonzero(num_visible)
            rows, relations, lists, spans, num_visible = (x[kept] for x in (rows, relations, lists, spans, num_visible))
            removed_spans = None if removed_spans is None else removed_spans[kept]
        own_nodes = nodes[rows] - stack.first_nodes[stack.dst_types][relations]
        columns = {"row": rows, "relation": relations, "count": num_visible.astype(np.float32)}
        if edge_filter.timed or stack.has_self_loops or stack.has_anywhere("weight"):
            columns |= self._read_degrees(own_nodes, lists, spans, removed_spans)

        # Choose among them.
        sources = stack.edge_column("src")
        fanouts = fanouts[relations]
        taken = np.where(fanouts == ALL, num_visible, np.minimum(num_visible, fanouts))
        if edge_filter.window is not None:  # Its edges are not scaled, so that the sums of the windows add up.
            first, last = (np.full(len(spans), bound) for bound in edge_filter.window)
            spans = narrow_spans(sources, spans, first, last)
            taken = span_lengths(spans) * (fanouts != 0)
            edges = expand_ranges(spans[:, 0], taken)
            src = sources.take(edges)
            columns["inverse_probability"] = np.where(fanouts != 0, np.float32(1), columns["count"])
        else:
            if edge_filter.timed and self.settings.most_recent:  # A list of just the latest edges is taken whole.
                is_recent = np.isin(relations, list(self.settings.most_recent))
                spans[is_recent, 0] = spans[is_recent, 1] - taken[is_recent]
            streams = fold_substreams(key, relations, tag_streams(own_nodes, None if tags is None else tags[rows]))
            arguments = (spans, self._removed, removed_spans, offsets_of(taken), streams)
            edges, src = draw_without_replacement(sources, *arguments, key=0, needs_numbers=bool(self._carried))
            columns["inverse_probability"] = columns["count"] / np.maximum(taken.astype(np.float32), 1)
        data = {name: stack.read_edges(name, edges) for name in self._carried}
        return SampledLists(columns | {"taken": taken}, {"src": src, **data})

    def _read_degrees(
        self, nodes: np.ndarray, lists: np.ndarray, spans: np.ndarray, removed_spans: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Returns each list's weighted `degree` and whether it is `looped`, counting only its visible edges."""
        stack = self.settings.graph.stack
        if self.settings.edge_filter.timed:  # A view by time keeps running totals.
            return {name: stack.edge_column(name).take(spans[:, 1] - 1) for name in ("degree", "looped")}
        degree = stack.in_degree.take(lists)
        looped = stack.looped.take(lists)
        if removed_spans is not None:
            affected = np.flatnonzero(span_lengths(removed_spans))
            removed = self._removed[expand_spans(removed_spans[affected])]
            num_removed = span_lengths(removed_spans[affected])
            weights = stack.read_edges("weight", removed) if stack.has_anywhere("weight") else np.ones(len(removed))
            degree[affected] -= segment_sums(weights, num_removed)
            is_loop = stack.edge_column("src").take(removed) == nodes[affected].repeat(num_removed)
            looped[affected[segment_sums(is_loop, num_removed) > 0]] = 0
        return {"degree": degree.clip(min=0), "looped": looped}
