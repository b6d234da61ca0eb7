"""A task on a store: the rule of time, the examples of each split, and the graph that carries messages."""

from functools import partial

import numpy as np

from launch.errors import ConfigError
from launch.tasks.base import Task
from launch.tasks.history import Timeline, build_history_options
from launch.tasks.mirrors import find_timeless_copies, with_reverses
from launch.tasks.splits import RowFilter, Splits, choose_rule
from partition.store.manifest import SPLITS
from sampling.data.label_table import with_label_history
from sampling.data.shards import LABELS, ShardedGraph, Table
from sampling.data.time_inputs import TimeInputs
from sampling.data.times import find_time_range, timed_tables
from sampling.data.views import HiddenEdges, HistoryOptions, build_edge_view
from sampling.examples.base import Examples
from sampling.examples.split_index import SplitIndex


class TaskData:
    """Building it is collective, and fills in the rest of the task's config."""

    def __init__(
        self,
        task: Task,
        graph: ShardedGraph,
        temporal: bool | None,
        seed: int,
        memory: int,
        recent: bool = False,
        time_inputs: bool = False,
    ) -> None:
        """`memory` is the bytes that a host may use for a pass over the graph. The others are keys of `sampler`."""
        self.task = task
        self.graph = graph
        """The store itself, from which the examples are read."""
        self.tables = task.tables(graph.manifest)
        self.timed = task.resolve_time(graph.manifest, respects_time(task, graph, temporal))
        """Whether each example sees only its own past."""
        task.inspect_graph(graph, self.timed)
        with graph.ranks.fail_together():
            self.target = task.build_target(graph)
        self.splits = build_splits(task, graph, temporal, seed, memory)
        self.hidden = task.find_hidden_edges(self.splits, self.timed)
        members = {split: SplitIndex(graph, self.tables, partial(self._is_member, split)) for split in SPLITS}
        self.recent = self.timed and recent
        """Whether each example sees only the most recent of its past."""
        self.time_inputs = self._fit_time_inputs(members) if self.timed and time_inputs else None
        if self.time_inputs and self.time_inputs.sees_held_out:
            self.hidden = None
        self.timeless_copies = find_timeless_copies(graph) if self.timed or task.freezes_graph else set()
        self.unread = task.find_unread_relations(graph.manifest, self.timed) | self.timeless_copies
        history = build_history_options(graph, self.recent, self.time_inputs, self.splits)
        self.messages = build_message_graph(graph, self.hidden, self.unread, self.timed, memory, history)
        """The view of the store that the model sees."""
        self.is_withheld: RowFilter = lambda _, rows: np.zeros(len(rows), bool)
        """Marks the rows that another task of the run holds out, and that this one therefore must not train on."""
        self.examples: dict[str, Examples] = {}
        for split in SPLITS:
            self.examples[split] = task.build_examples(self, split, members[split])
        if task.config.metric is None:
            task.set_keys(metric=task.choose_metric(self))

    def withhold(self, is_withheld: RowFilter) -> None:
        """Builds the training examples anew without these rows, on the `messages` as they now are. Collective."""
        self.is_withheld = is_withheld

        def is_member(table: Table, rows: np.ndarray) -> np.ndarray:
            return self._is_member("train", table, rows) & ~is_withheld(table, rows)

        self.examples["train"] = self.task.build_examples(self, "train", SplitIndex(self.graph, self.tables, is_member))

    def _fit_time_inputs(self, members: dict[str, SplitIndex]) -> TimeInputs:
        task, manifest = self.task, self.graph.manifest
        delay = getattr(task.config, "label_delay", None)
        sources = task.list_label_sources(manifest)
        paired = task.list_paired_relations(manifest)
        inputs = Timeline(self.graph, members).fit_inputs(self.target, delay, sources, paired)
        self.target = task.adopt_time_inputs(self.target, inputs)
        return inputs

    def _is_member(self, split: str, table: Table, rows: np.ndarray) -> np.ndarray:
        is_member = self.splits.codes(table, rows) == SPLITS[split]
        return is_member & self.task.is_example(self.graph, table, rows)


def respects_time(task: Task, graph: ShardedGraph, temporal: bool | None) -> bool:
    """Decides `sampler.temporal`. Unset, it is on unless no example could see anything later. Collective."""
    tables = task.tables(graph.manifest)
    timeless = [graph.schema(table).name for table in tables if "time" not in graph.schema(table).columns]
    if temporal is False or (temporal is None and len(timeless) == len(tables)):
        return False
    with graph.ranks.fail_together():
        if temporal and (timeless or task.level == "graph"):
            name = timeless[0] if timeless else "graph"
            raise ConfigError(f"sampler.temporal needs nodes or edges with a `time` to learn, unlike {name!r}")
        if timeless:
            raise ConfigError(
                f"some of task.relations have times, and {timeless[0]!r} has none; list only one sort, or set "
                "sampler.temporal=false if time does not matter"
            )
    if temporal or tables == [LABELS]:
        return True
    first_example, _ = find_time_range(graph, tables)
    first, last = find_time_range(graph, timed_tables(graph))
    # An edge must not see even its own time. Where the store has only one, that time tells nothing.
    return last > (first if task.level == "edge" else first_example)


def build_splits(task: Task, graph: ShardedGraph, temporal: bool | None, seed: int, memory: int) -> Splits:
    """Returns the task's splits, and records in its config how they were made. Collective."""
    tables = task.tables(graph.manifest)
    with graph.ranks.fail_together():
        rule = choose_rule(graph, task.config, tables, by_time=temporal is not False)
    split_seed = seed if task.config.split_seed is None else task.config.split_seed
    config = task.config.model_copy(update={"split_by": rule, "split_seed": split_seed})
    splits = Splits(graph, config, tables, task.split_shares, memory, partial(task.is_example, graph))
    task.set_keys(split_by=splits.rule, split_seed=split_seed if splits.rule in ("ids", "numbers") else None)
    return splits


def build_message_graph(
    graph: ShardedGraph,
    hidden: HiddenEdges | None,
    unread: set[int],
    timed: bool,
    memory: int,
    history: HistoryOptions | None = None,
) -> ShardedGraph:
    """Returns the view without the hidden edges and the unread relations, in order of time if `timed`. Collective."""
    if not (hidden or unread or timed):
        return graph
    unread_relations = set(with_reverses(unread, graph.manifest))

    def is_hidden(relation: int, edges: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        if hidden is None or relation in unread_relations:
            return np.full(len(edges), relation in unread_relations)
        return hidden(relation, edges, src, dst)

    view = build_edge_view(graph, is_hidden, timed, memory, history)
    labels = history.inputs.labels if history and history.inputs else None
    if history and history.read_labels and labels and labels.node_type is not None:
        return with_label_history(view, history.read_labels, labels.width, memory)
    return view
