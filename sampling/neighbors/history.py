"""Computes the inputs that `TimeInputs` describes: ages, the calendar, and summaries of earlier edges and labels.

A view by time keeps each node's edges in order, with running sums of their labels. So a summary of all of a node's past
takes one binary search and a few reads, however long that past is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import carray

from partition.caching import compiled
from sampling.data.column import Column
from sampling.data.shards import EMPTY, LABELS, ShardedGraph
from sampling.data.time_inputs import AGE_SCALE_RATIO, AGE_WIDTH, EVENT_LAGS, EVENTS_WIDTH, LABEL_WINDOWS, TimeInputs
from sampling.data.times import LATEST, ordered_times, to_real_times
from sampling.distributed.channel import Channel
from sampling.distributed.route import Route
from sampling.neighbors.lookup import narrow_spans
from unified.ops.compiled import in_parallel, pointer, prefetch_row

LAST_EVENT = 1
"""The column of a summary that has the recency of the last event."""
NEVER = -1.5
"""The recency of an event that has not happened. That of one as old as the training period is -1."""
_FINEST_AGE = 1e-6  # of the span
_OLDEST_AGE = 7.0  # Its recency is still above `NEVER`.
_INVERSE_SCALES = AGE_SCALE_RATIO ** np.arange(1, AGE_WIDTH + 1, dtype=np.float32)
_READS_PER_SUMMARY = 16
_AHEAD = 8  # how many iterations a prefetch comes before its read


class _Events(NamedTuple):
    """For each of some nodes or pairs, a span of the rows of two columns."""

    spans: np.ndarray
    times: Column
    label_sums: Column | None
    are_labels: bool = False
    """They are the rows of a label table, so that even their existence is known only after the delay."""


@dataclass(frozen=True)
class History:
    """Describes nodes, edges and pairs as of some times, each of which is the latest ordered time that may be seen."""

    graph: ShardedGraph
    """A view by time, which was built for these `inputs`."""
    inputs: TimeInputs
    channel: Channel

    def describe_nodes(self, ntype: str, nodes: np.ndarray, latest: np.ndarray) -> np.ndarray:
        """Returns [nodes, `TimeInputs.node_width`] for nodes of any host. Collective."""
        graph, inputs = self.graph, self.inputs
        described = self._ask_owners(partial(self._summarize_nodes, ntype), ntype, nodes, latest)
        now = self._find_now(latest)
        column = described.shape[1]
        if graph.ntypes.index(ntype) in inputs.timed_types:
            column -= AGE_WIDTH
            times = graph.read(graph.node_column(ntype, "time"), nodes, self.channel)
            _encode_ages(now - times, inputs.span, described, column)
        if inputs.frequencies:
            _encode_calendar(now, np.array(inputs.frequencies), described, column - 2 * len(inputs.frequencies))
        return described

    def describe_edges(self, relation: int, columns: dict[str, np.ndarray], latest: np.ndarray) -> np.ndarray:
        """Returns [edges, `TimeInputs.edge_width`], and takes `time` and `known_label` out of a draw's `columns`."""
        inputs = self.inputs
        times = columns.pop("time")
        described = np.zeros((len(times), inputs.edge_width), np.float32)
        stored = columns.get("feat", columns.get("weight"))
        if stored is not None:
            stored = stored[:, None] if stored.ndim == 1 else stored
            described[:, : stored.shape[1]] = stored
        first_label = inputs.stored_edge_width + AGE_WIDTH
        if relation in inputs.timed_relations:
            ages = self._find_now(latest) - to_real_times(self.graph, times)
            _encode_ages(ages, inputs.span, described, inputs.stored_edge_width)
        if relation in inputs.labelled_relations:
            is_known = times <= self._find_latest_labelled(latest)
            described[:, first_label:] = columns.pop("known_label") * is_known[:, None]
        return described

    def describe_pairs(
        self, ntypes: tuple[str, str], src: np.ndarray, dst: np.ndarray, latest: np.ndarray
    ) -> np.ndarray:
        """Returns [..., `TimeInputs.pair_width`] for pairs of these types. The arrays broadcast. Collective.

        For each relation it has a summary of the edges from `src` to `dst`, and one of those from `dst` to `src`.
        """
        shape = np.broadcast_shapes(src.shape, dst.shape, latest.shape)
        src, dst, latest = (np.broadcast_to(values, shape).flatten() for values in (src, dst, latest))
        columns = [np.empty((len(src), 0), np.float32)]
        for relation in self.inputs.paired_relations:
            src_type, _, dst_type = self.graph.manifest.relations[relation].key
            for types, senders, receivers in ((ntypes, src, dst), (ntypes[::-1], dst, src)):
                if types == (src_type, dst_type):
                    summarize = partial(self._summarize_pairs, relation)
                    columns.append(self._ask_owners(summarize, dst_type, receivers, senders, latest))
                else:
                    columns.append(np.zeros((len(src), self.inputs.summary_width(relation)), np.float32))
                    columns[-1][:, 1:EVENTS_WIDTH] = NEVER
        return np.hstack(columns).reshape(*shape, self.inputs.pair_width)

    def _ask_owners(
        self, answer: Callable[..., np.ndarray], ntype: str, nodes: np.ndarray, *arguments: np.ndarray
    ) -> np.ndarray:
        """Returns `answer(nodes, *arguments)`, of which each row is computed on the host of its node. Collective."""
        graph = self.graph
        if graph.has_all_edges:
            return answer(nodes, *arguments)
        peers = graph.peers(graph.manifest.node_type(ntype).bounds, nodes)
        route = Route(np.stack([nodes, *arguments], 1), peers, self.channel)
        return route.reply(answer(*np.ascontiguousarray(route.asked.T)))[route.places]

    def _summarize_nodes(self, ntype: str, nodes: np.ndarray, latest: np.ndarray) -> np.ndarray:
        """Returns the rows of `describe_nodes`, of which only the leading columns, the summaries, are filled in."""
        graph, inputs = self.graph, self.inputs
        type_index = graph.ntypes.index(ntype)
        described = np.empty((len(nodes), inputs.node_width(graph.manifest, type_index)), np.float32)
        column = 0
        for relation in graph.relations_into(ntype):
            if relation in inputs.timed_relations:
                events = self._find_edges(relation, "", graph.spans[relation].take(nodes))
                self._summarize(events, latest, described, column)
                column += inputs.summary_width(relation)
        if inputs.labels and inputs.labels.node_type == type_index:
            spans = graph.node_column(ntype, "label_spans").take(nodes)
            times, sums = graph.column(LABELS, "ordered_time"), graph.column(LABELS, "label_sums")
            self._summarize(_Events(spans, times, sums, are_labels=True), latest, described, column)
        return described

    def _summarize_pairs(self, relation: int, dst: np.ndarray, src: np.ndarray, latest: np.ndarray) -> np.ndarray:
        sources = self.graph.edge_column(relation, "pair_src")
        spans = narrow_spans(sources, self.graph.spans[relation].take(dst), src, src + 1)
        described = np.empty((len(dst), self.inputs.summary_width(relation)), np.float32)
        self._summarize(self._find_edges(relation, "pair_", spans), latest, described, 0)
        return described

    def _find_edges(self, relation: int, prefix: str, spans: np.ndarray) -> _Events:
        """`prefix` chooses among the view's columns: those in order of time, or those in order of source and time."""
        times = self.graph.edge_column(relation, f"{prefix}time")
        is_labelled = relation in self.inputs.labelled_relations
        return _Events(spans, times, self.graph.edge_column(relation, f"{prefix}label_sums") if is_labelled else None)

    def _summarize(self, events: _Events, latest: np.ndarray, described: np.ndarray, column: int) -> None:
        """Writes a summary of each span of events into its row of `described`, from this column on."""
        spans, times, sums, are_labels = events
        latest_labelled = latest if sums is None else self._find_latest_labelled(latest)
        in_parallel(
            _summarize_events,
            len(spans),
            spans,
            times.starts(spans),
            EMPTY if sums is None else sums.starts(spans),
            0 if sums is None else sums.shape[0],
            latest_labelled if are_labels else latest,
            latest_labelled,
            self._find_now(latest),
            self.graph.has_integer_times,
            self.inputs.span,
            described,
            column,
            cost=_READS_PER_SUMMARY,
        )

    def _find_now(self, latest: np.ndarray) -> np.ndarray:
        """Returns the examples' own times, as float64."""
        return to_real_times(self.graph, latest + self.inputs.strict)

    def _find_latest_labelled(self, latest: np.ndarray) -> np.ndarray:
        """Returns the latest ordered times whose labels are known."""
        delay = self.inputs.labels.delay if self.inputs.labels else 0
        if not delay:
            return latest
        if self.graph.has_integer_times:
            return latest + self.inputs.strict - math.ceil(delay)
        return np.minimum(latest, ordered_times(self.graph, self._find_now(latest) - delay))


@compiled
def _encode_ages(ages: np.ndarray, span: float, described: np.ndarray, column: int) -> None:
    """Writes 1 / (1 + age / scale), for scales that fall from a quarter of the span by factors of four."""
    for i in range(len(ages)):
        age = np.float32(max(ages[i], 0) / span)
        for k in range(AGE_WIDTH):
            described[i, column + k] = np.float32(1) / (np.float32(1) + age * _INVERSE_SCALES[k])


@compiled
def _encode_calendar(now: np.ndarray, frequencies: np.ndarray, described: np.ndarray, column: int) -> None:
    """Writes the sines of each time's phases, and then their cosines. Rows come in runs of one time."""
    count = len(frequencies)
    waves = np.empty(2 * count, np.float32)
    for i in range(len(now)):
        if i == 0 or now[i] != now[i - 1]:
            for k in range(count):
                angle = np.float32(2 * np.pi * (now[i] * frequencies[k] % 1))
                waves[k] = math.sin(angle)
                waves[count + k] = math.cos(angle)
        for k in range(2 * count):
            described[i, column + k] = waves[k]


@compiled
def _summarize_events(
    first: int,
    last: int,
    spans: np.ndarray,
    time_lists: np.ndarray,
    sum_lists: np.ndarray,
    label_width: int,
    latest: np.ndarray,
    latest_labelled: np.ndarray,
    now: np.ndarray,
    are_integers: bool,
    span: float,
    described: np.ndarray,
    first_column: int,
) -> None:
    """Writes the count of each span's events up to `latest`, the recencies of some, and the means of their labels.

    `time_lists` has the address of each span's rising ordered times, and `sum_lists` that of the running sums of its
    encoded labels, whose first column counts them.
    """
    float_like = np.empty(0, np.float64)
    for i in range(first, last):
        ahead = min(i + _AHEAD, last - 1)
        prefetch_row(time_lists[ahead], 8 * (spans[ahead, 1] - spans[ahead, 0]))
        summary = described[i, first_column:]
        times = carray(pointer(time_lists[i], latest), spans[i, 1] - spans[i, 0])
        count = np.searchsorted(times, latest[i], "right")
        summary[0] = _squash_count(count)
        column = 1
        for lag in EVENT_LAGS:
            summary[column] = _find_recency(times[count - lag], now[i], are_integers, span) if count >= lag else NEVER
            column += 1
        summary[column] = _find_recency(times[0], now[i], are_integers, span) if count else NEVER
        if not label_width:
            continue
        summary[EVENTS_WIDTH : EVENTS_WIDTH + 1 + (label_width - 1) * (len(LABEL_WINDOWS) + 1)] = 0
        if latest_labelled[i] < latest[i]:
            count = np.searchsorted(times[:count], latest_labelled[i], "right")
        if not count:
            continue
        sums = carray(pointer(sum_lists[i], float_like), (count, label_width))
        summary[EVENTS_WIDTH] = _squash_count(sums[count - 1, 0])
        column = EVENTS_WIDTH + 1
        for index in range(len(LABEL_WINDOWS) + 1):
            before = count - 1 - LABEL_WINDOWS[index] if index < len(LABEL_WINDOWS) else -1
            num_labels = sums[count - 1, 0] - (sums[before, 0] if before >= 0 else 0)
            for k in range(1, label_width):
                total = sums[count - 1, k] - (sums[before, k] if before >= 0 else 0)
                summary[column] = total / (num_labels + 1)  # A mean of few labels shrinks to the training mean, 0.
                column += 1


@compiled(inline="always")
def _squash_count(count: float) -> float:
    return math.log(np.float32(1 + count)) / 2


@compiled(inline="always")
def _find_recency(time: int, now: float, are_integers: bool, span: float) -> float:
    """Returns a number that falls with the logarithm of the age, from about 2.5 for an event that has just happened."""
    real = np.float64(time) if are_integers else np.int64(time ^ ((time >> 63) & LATEST)).view(np.float64)
    age = min(max(now - real, 0) / span, _OLDEST_AGE)
    return -1 - math.log(np.float32(age + _FINEST_AGE)) / 4
