"""Tasks that share an encoder: what any of them holds out is hidden from all of them."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from launch.errors import ConfigError
from launch.tasks.data import TaskData, build_message_graph
from launch.tasks.history import Timeline, build_history_options
from launch.tasks.mirrors import with_reverses
from partition.store.manifest import SPLITS
from sampling.data.shards import GRAPHS, LABELS, Table
from sampling.data.times import LATEST, ordered_times
from sampling.data.views import HiddenEdges


def hide_from_all(tasks: Mapping[str, TaskData], memory: int) -> None:
    """Takes what each task holds out from the others' messages and from their training examples. Collective."""
    all_data = list(tasks.values())
    first = all_data[0]
    with first.graph.ranks.fail_together():
        _check_times(tasks)
    hidden = join_hidden_edges([data.hidden for data in all_data])
    unread = set().union(*(data.unread for data in all_data))
    end_of_training = min(map(_find_end_of_training, all_data))
    for data in all_data:
        if data.time_inputs and first.time_inputs:  # The encoder reads every task's ages on one scale.
            scale = first.time_inputs.model_dump(include={"span", "frequencies"})
            data.time_inputs = data.time_inputs.model_copy(update=scale)
        if data is first or data.timed:
            history = build_history_options(data.graph, data.recent, data.time_inputs, data.splits)
            data.messages = build_message_graph(data.graph, hidden, unread, data.timed, memory, history)
        else:
            data.messages = first.messages
        others = [other for other in all_data if other is not data]
        unread_by_others = set().union(*(with_reverses(other.unread, data.graph.manifest) for other in others))
        data.withhold(partial(_is_withheld, data, others, unread_by_others, end_of_training))


def join_hidden_edges(parts: Sequence[HiddenEdges | None]) -> HiddenEdges | None:
    """Returns the function that marks the edges which any of these hides."""
    hiding = [part for part in parts if part is not None]
    if not hiding:
        return None
    return lambda *edges: np.logical_or.reduce([is_hidden(*edges) for is_hidden in hiding])


def _check_times(tasks: Mapping[str, TaskData]) -> None:
    timed = [name for name, data in tasks.items() if data.timed]
    timeless = [name for name, data in tasks.items() if not data.timed]
    if timed and timeless:
        raise ConfigError(
            f"the examples of tasks.{timed[0]} keep to their times, and those of tasks.{timeless[0]} do not, so they "
            "would teach the encoder the future; train the two apart, or set sampler.temporal=false if time does not "
            "matter"
        )


def _find_end_of_training(data: TaskData) -> int:
    """Returns the last ordered time that no held-out example of the task precedes, if its split follows time."""
    if not data.timed or data.task.is_scored_by_loss:
        return LATEST
    return Timeline(data.graph, {split: data.examples[split].index for split in SPLITS}).end_of_training


def _is_withheld(
    data: TaskData, others: list[TaskData], unread: set[int], end_of_training: int, table: Table, rows: np.ndarray
) -> np.ndarray:
    """Marks those of a task's rows that it must not train on. The others do not read the relations `unread`."""
    graph = data.graph
    is_withheld = np.full(len(rows), table[0] == "edges" and table[1] in unread)
    if data.timed:
        is_withheld |= ordered_times(graph, graph.column(table, "time").take(rows)) > end_of_training
    for other in others:
        if table[0] == "edges" and other.hidden:
            is_withheld |= other.hidden(table[1], rows, *graph.edge_endpoints(table[1], rows))
        if data.task.reads_labels and not other.task.is_scored_by_loss:
            is_withheld |= _is_held_out(other, table, rows)
    return is_withheld


def _is_held_out(data: TaskData, table: Table, rows: np.ndarray) -> np.ndarray:
    """Marks the rows that are validation or test examples of a task, or nodes of its held-out graphs."""
    if data.tables == [GRAPHS] and table[0] == "nodes":
        graphs, places = np.unique(data.graph.column(table, "graph").take(rows), return_inverse=True)
        return _is_held_out(data, GRAPHS, graphs.astype(np.int64))[places]
    if table not in data.tables or table == LABELS:  # Each task's label table is another one.
        return np.zeros(len(rows), bool)
    return (data.splits.codes(table, rows) >= SPLITS["val"]) & data.task.is_example(data.graph, table, rows)
