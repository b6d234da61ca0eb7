"""What a trained model may see of a store at inference: which edges carry messages, and as of which time."""

import logging
from functools import cached_property

import numpy as np

from launch.config import InferConfig
from launch.runs.checkpoint import Meta
from launch.tasks import Task
from launch.tasks.base import restore_task
from launch.tasks.data import build_message_graph, respects_time
from launch.tasks.held_out import HeldOutEdges
from launch.tasks.history import build_history_options
from launch.tasks.mirrors import find_timeless_copies
from launch.tasks.sharing import join_hidden_edges
from launch.tasks.splits import Splits
from sampling.data.shards import LABELS, ShardedGraph, Table
from sampling.data.times import find_time_range, timed_tables
from sampling.data.views import HiddenEdges
from sampling.distributed.ranks import JobError

log = logging.getLogger(__name__)


class Visibility:
    """Decides what the model sees of a store. Every rank must use the same methods and properties."""

    def __init__(self, store: ShardedGraph, task: Task, temporal: bool | None, config: InferConfig, meta: Meta) -> None:
        self.store = store
        self._meta = meta
        self._task = task
        self._temporal = temporal
        self._config = config
        self._is_same_store = store.manifest.fingerprint == meta.store
        self._hidden: HiddenEdges | None = None
        self._others = []
        """Those of any other tasks of the run. What they hide is hidden here too."""
        for other in meta.other_tasks.values():
            other_task = restore_task(other.settings["task"])
            other_task.fit_to_store(store.manifest)
            self._others.append(Visibility(store, other_task, temporal, config, other))
        column = task.config.split if task.config.split_by == "column" else None
        if self._may_hide and any(column in relation.splits for relation in store.manifest.relations):
            log.info(f"Edges that the column {column!r} holds out carry no messages; infer.held_out=true lets them")
            self._hidden = self._find_held_out()

    @property
    def _may_hide(self) -> bool:
        inputs = self._meta.time_inputs
        is_history = inputs is not None and inputs.sees_held_out and self._temporal is not False
        return self._task.removes_examples and not (self._config.held_out or is_history)

    def _find_held_out(self) -> HiddenEdges | None:
        splits = self._build_splits(self._task.tables(self.store.manifest))
        return self._task.find_hidden_edges(splits, bool(self._temporal))

    def _build_splits(self, tables: list[Table]) -> Splits:
        task, store = self._task, self.store
        return Splits(
            store,
            task.config,
            tables,
            task.split_shares,
            self._config.memory,
            lambda table, rows: task.is_example(store, table, rows),
        )

    def hide_held_out_among(self, relations: np.ndarray, src: np.ndarray, dst: np.ndarray) -> None:
        """Keeps the edges hidden that the run's own split held out, if any of these pairs is one of them.

        The user did not choose that split, so their embeddings normally use all of their edges. But a table with such
        a pair is a test of the model, and the pair must not be its own evidence. `relations` has each pair's place
        among the task's. Call it before `build_view`.
        """
        rule = self._task.config.split_by
        if not self._may_hide or rule == "column" or not (self._is_same_store or rule == "ids"):
            return
        held_out = self._find_held_out()
        if not isinstance(held_out, HeldOutEdges):
            return
        ranks = self.store.ranks
        local_pairs = np.arange(ranks.rank, len(src), ranks.size)
        targets = np.array([index for _, index in self._task.tables(self.store.manifest)])
        counts = held_out.count_between(targets[relations[local_pairs]], src[local_pairs], dst[local_pairs])
        if ranks.main.any(bool(counts.any())):
            log.info(
                "Some pairs are validation or test edges, so those edges carry no messages; "
                "infer.held_out=true lets them"
            )
            self._hidden = held_out

    @cached_property
    def unread_relations(self) -> set[int]:
        """The relations that carry no messages at all, and neither do their reverses."""
        unread: set[int] = set()
        for each in (self, *self._others):
            unread |= each._task.find_unread_relations(self.store.manifest, bool(self._temporal))
        if self._temporal or any(each._task.freezes_graph for each in (self, *self._others)):
            unread |= find_timeless_copies(self.store)
        return unread

    def build_view(self, timed: bool) -> ShardedGraph:
        """Returns the graph that carries messages. In a `timed` one, each node's edges are in order of time."""
        hidden = join_hidden_edges([each._hidden for each in (self, *self._others)])
        history = None
        if timed:
            recent = bool(self._meta.settings["sampler"].get("recent"))
            history = build_history_options(self.store, recent, self._meta.time_inputs, self._find_label_splits())
        return build_message_graph(self.store, hidden, self.unread_relations, timed, self._config.memory, history)

    def _find_label_splits(self) -> Splits | None:
        """Returns the run's split, if it kept held-out labels from being inputs and this store has that split."""
        inputs, config = self._meta.time_inputs, self._task.config
        if inputs is None or inputs.labels is None or inputs.sees_held_out or self._config.held_out:
            return None
        tables = self._task.tables(self.store.manifest) if inputs.labels.relations else [LABELS]
        schema = self.store.schema(tables[0])
        has_split = config.split in schema.splits or config.fold in schema.folds
        return self._build_splits(tables) if has_split or config.split_by != "column" else None

    @cached_property
    def types_with_own_times(self) -> list[str]:
        """The node types that are embedded as of each node's own time, unless a request gives other times."""
        store, task = self.store, self._task
        if task.level != "node" or self._temporal is False or self._meta.target.timed_labels:
            return []
        if self._temporal:
            self._require_times()
        if not respects_time(task, store, None):
            return []
        return [nodes.name for nodes in store.manifest.node_types if "time" in nodes.columns]

    @cached_property
    def reads_given_times(self) -> bool:
        """Whether the rows of a request with a `time` column are answered as of those times."""
        if self._temporal is False or self._task.level == "graph":
            return False
        if self._temporal:
            self._require_times()
            return True
        first, last = find_time_range(self.store, timed_tables(self.store))
        # Where all the edges have one time, training let an edge see that time.
        return first < last or (first == last and self._task.level == "node")

    def _require_times(self) -> None:
        store = self.store
        if self._meta.target.timed_labels:  # Their times are not the store's, which may have none.
            return
        tables = self._task.tables(store.manifest) if self._task.level == "node" else timed_tables(store)
        if not tables or "time" not in store.schema(tables[0]).columns:
            raise JobError(
                f"the run was trained to see only each example's past, and {store.store.root} lacks those times; "
                "set sampler.temporal=false to use the graph as it stands"
            )
