"""Which examples train, validate and test."""

from collections.abc import Callable

import numpy as np

from launch.errors import ConfigError
from launch.tasks.config import SplitRule, TaskConfig
from launch.tasks.time_split import find_time_cuts
from launch.tasks.user_split import can_split_by_user, split_by_user
from partition.hashing import hash_ids, hash_pairs, split_codes
from partition.mixing import fractions, random_key
from partition.store.manifest import SPLITS, split_column
from sampling.data.column import Column
from sampling.data.ids import hash_node_ids
from sampling.data.shards import LABELS, ShardedGraph, Table
from sampling.data.times import ordered_times
from sampling.examples.links import find_reverse_relation
from sampling.examples.mixed import LocalEdges, NodeRows, count_edges_at_once
from sampling.examples.split_index import SplitIndex

Shares = tuple[float, float, float]
RowFilter = Callable[[Table, np.ndarray], np.ndarray]


class Splits:
    """Gives each row of a task's tables its split. Building it is collective.

    The user's own split column comes first. Without one, examples that have times are split by time, and others by a
    hash of the user's ids, which does not change with the parts, the order of the rows, or further rows.
    """

    def __init__(
        self,
        graph: ShardedGraph,
        config: TaskConfig,
        tables: list[Table],
        shares: Shares,
        memory: int,
        is_example: RowFilter | None = None,
    ) -> None:
        """`config.split_by` and `config.split_seed` are set. A split by time counts the rows that `is_example`."""
        self.graph = graph
        self.memory = memory
        self.rule = config.split_by
        self._config = config
        self._tables = tables
        self._shares = shares
        self._drawn: dict[Table, Column] = {}
        if self.rule == "time":
            examples = SplitIndex(graph, tables, is_example or (lambda _, rows: np.ones(len(rows), bool)))
            if (cuts := find_time_cuts(graph, examples, shares)) is None:
                self.rule = choose_rule(graph, config.model_copy(update={"split_by": None}), tables, by_time=False)
            self._time_cuts = cuts
        if self.rule == "user_time":
            for _, index in tables:
                self._drawn |= split_by_user(graph, index, shares, memory)
        if self.rule == "ids" and tables[0][0] == "edges":
            self._draw_edges([index for _, index in tables])

    @property
    def column(self) -> str | None:
        """The name of the split column, if that is what it reads."""
        return self._config.split if self.rule == "column" else None

    def describe(self) -> str:
        """Says where the split comes from, for the log."""
        shares = "/".join(f"{100 * share:.0f}" for share in self._shares)
        if self.rule == "time":
            return f"a {shares} split by time"
        if self.rule == "user_time":
            return f"a {shares} split of each user's edges by time"
        if self.rule != "column":
            return f"a random {shares} split{' of the pairs' * (self._tables[0][0] == 'edges')}"
        if self.graph.schema(self._tables[0]).random_split:
            return "a random split, drawn when the store was built"
        return f"fold {self._config.fold}" if self.column is None else f"the column {self.column!r}"

    def codes(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """Returns each row's value in `SPLITS`, or 0. The rows are of this host; nodes and graphs must rise."""
        graph = self.graph
        if self.rule == "time":
            times = ordered_times(graph, graph.column(table, "time").take(rows))
            return 1 + np.searchsorted(np.array(self._time_cuts), times)
        if self.rule == "numbers":
            return self._codes_by_number(table[1], rows)
        if table in self._drawn:
            return self._drawn[table].take(rows)
        if self.rule == "ids":
            return split_codes(self._hash_rows(table, rows), self._shares)
        if self.column is not None:
            return graph.column(table, split_column(self.column)).take(rows)
        return self._codes_by_fold(table, rows)

    def _codes_by_fold(self, table: Table, rows: np.ndarray) -> np.ndarray:
        folds = self.graph.column(table, "fold").take(rows)
        all_folds = self.graph.schema(table).folds
        test_fold = self._config.fold or 0
        val_fold = all_folds[(all_folds.index(test_fold) + 1) % len(all_folds)]
        conditions = [folds == test_fold, folds == val_fold, folds >= 0]
        return np.select(conditions, [SPLITS["test"], SPLITS["val"], SPLITS["train"]])

    def _codes_by_number(self, index: int, edges: np.ndarray) -> np.ndarray:
        """The split that checkpoint formats 1 and 2 had. It holds only for the one store that they were trained on."""
        relation = self.graph.manifest.relations[index]
        rising, places = np.unique(edges, return_inverse=True)
        src, dst = self.graph.edge_endpoints(index, rising)
        src = src + self.graph.type_offsets[relation.src_type]
        dst = dst + self.graph.type_offsets[relation.dst_type]
        pairs = np.minimum(src, dst) << 32 | np.maximum(src, dst)
        chances = fractions(random_key(self._config.split_seed or 0), pairs)
        return 1 + np.searchsorted(np.cumsum(self._shares[:2]), chances)[places]

    def _hash_rows(self, table: Table, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty(0, np.uint64)
        if table == LABELS:  # All the rows of a node go together.
            rows = self.graph.column(LABELS, "node").take(rows)
            table = self.graph.nodes(self.graph.schema(LABELS).name)
        return hash_ids(self.graph.user_ids(table, rows), self._config.split_seed or 0)

    def _draw_edges(self, targets: list[int]) -> None:
        """An edge goes by its unordered pair, so that its reverse and its parallel copies are in the same split."""
        graph = self.graph
        reverses = [index for target in targets if (index := find_reverse_relation(graph.manifest, target)) is not None]
        relations = sorted({*targets, *reverses})
        ntypes = sorted({ntype for index in targets for ntype in graph.manifest.relations[index].key[::2]})
        seed = self._config.split_seed or 0
        id_hashes = NodeRows(graph, {ntype: hash_node_ids(graph, ntype, seed, self.memory) for ntype in ntypes})
        stack = graph.stack

        def draw(relations: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
            src_hashes = id_hashes.read(stack.first_nodes[stack.src_types[relations]] + src)
            dst_hashes = id_hashes.column.take(stack.first_nodes[stack.dst_types[relations]] + dst)
            return split_codes(hash_pairs(src_hashes.view(np.uint64), dst_hashes.view(np.uint64)), self._shares)

        codes = LocalEdges(graph, relations).derive_codes(draw, count_edges_at_once(graph, self.memory))
        self._drawn |= {graph.edges(index): column for index, column in codes.items()}


def choose_rule(graph: ShardedGraph, config: TaskConfig, tables: list[Table], by_time: bool) -> SplitRule:
    """Returns `task.split_by`, after checking that the store allows it. `by_time` says that time matters."""
    has_column = config.split is not None or config.fold is not None
    has_users_column = has_column and not graph.schema(tables[0]).random_split
    has_times = all("time" in graph.schema(table).columns for table in tables)
    rule = config.split_by
    if rule is None:
        if by_time and has_times and not has_users_column:
            return "time"
        return "column" if has_column else "ids"
    if rule == "column" and not has_column:
        raise ConfigError("task.split_by=column needs a split column, and the examples have none")
    if rule == "time" and not has_times:
        raise ConfigError("task.split_by=time needs a `time` column, and the examples have none")
    if rule == "user_time" and not all(role == "edges" and can_split_by_user(graph.manifest, i) for role, i in tables):
        raise ConfigError(
            "task.split_by=user_time needs edges with a `time` column, whose reverses are a relation of their own: "
            "give the two ends different types, or partition with data.directed=true and data.reverse=true"
        )
    if rule == "numbers" and tables[0][0] != "edges":
        raise ConfigError("task.split_by=numbers is for edges only")
    return rule
