"""Which edges link prediction hides: the validation and test edges, and every edge that would give one away."""

import numpy as np

from launch.errors import ConfigError
from launch.tasks.mirrors import Mirrors, with_reverses
from launch.tasks.splits import Splits
from partition.store.manifest import SPLITS, split_column
from sampling.examples.mixed import Companions, LocalEdges, count_edges_at_once, count_edges_between
from sampling.examples.split_index import group_positions
from sampling.spans import find_segment


class HeldOutEdges:
    """Calling it marks the hidden edges, as `sampling.data.views.Hidden` describes. Building it is collective."""

    def __init__(self, splits: Splits, targets: list[int], mirrors: Mirrors, timed: bool) -> None:
        self._splits = splits
        self._graph = splits.graph
        self._timed = timed
        manifest = self._graph.manifest
        self._with_splits = set(with_reverses(targets, manifest))
        repeated_by_mirror = {
            index: repeated
            for mirror, repeated in mirrors.items()
            for index in with_reverses([mirror], manifest)
            # A pair may meet many times, and the rule of time hides the later meetings.
            if not (timed and "time" in manifest.relations[index].columns)
        }
        self._repeated = Companions(self._graph, repeated_by_mirror)
        size = 1 + count_edges_at_once(self._graph, splits.memory) // self._repeated.most_ways
        self._repeats_held_out = LocalEdges(self._graph, sorted(repeated_by_mirror)).derive_codes(self._look_up, size)

    def __call__(self, relation: int, edges: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        hidden = np.zeros(len(edges), bool)
        if (codes := self._read_codes(relation, edges)) is not None:
            if not self._timed:
                self._check_pairs(relation, codes, src, dst)
            hidden |= codes >= SPLITS["val"]
        if relation in self._repeats_held_out:
            hidden |= self._repeats_held_out[relation].take(edges) > 0
        return hidden

    def is_given_away(self, target: int, edges: np.ndarray) -> np.ndarray:
        """Marks the training edges of a target whose pair another target holds out."""
        if target not in self._repeats_held_out:
            return np.zeros(len(edges), bool)
        is_training = self._splits.codes(self._graph.edges(target), edges) == SPLITS["train"]
        return is_training & (self._repeats_held_out[target].take(edges) > 0)

    def count_between(self, targets: int | np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Counts the held-out edges from `src[i]` to `dst[i]`, in one target or in `targets[i]`. Collective."""
        return count_edges_between(self._graph, np.broadcast_to(targets, len(src)), src, dst, self._is_held_out)

    def _is_held_out(self, edges: np.ndarray) -> np.ndarray:
        """Takes stacked edges."""
        first_edges = self._graph.stack.first_edges
        is_held_out = np.zeros(len(edges), bool)
        for relation, places in group_positions(find_segment(first_edges, edges)):
            if (codes := self._read_codes(relation, edges[places] - first_edges[relation])) is not None:
                is_held_out[places] = codes >= SPLITS["val"]
        return is_held_out

    def _read_codes(self, relation: int, edges: np.ndarray) -> np.ndarray | None:
        """Returns None for a relation that has no split. Any relation may have the user's split column."""
        table, column = self._graph.edges(relation), self._splits.column
        if column is not None:
            has_column = column in self._graph.schema(table).splits
            return self._graph.column(table, split_column(column)).take(edges) if has_column else None
        return self._splits.codes(table, edges) if relation in self._with_splits else None

    def _look_up(self, mirrors: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Marks those of the mirrors' edges whose pair is held out in a target that they repeat. Collective."""
        origins, *edges = self._repeated.expand(mirrors, src, dst)
        is_held_out = np.zeros(len(src), bool)
        is_held_out[origins[self.count_between(*edges) > 0]] = True
        return is_held_out

    def _check_pairs(self, index: int, codes: np.ndarray, src: np.ndarray, dst: np.ndarray) -> None:
        """Refuses parallel edges of which only some are held out. They lie next to each other."""
        is_parallel = (src[1:] == src[:-1]) & (dst[1:] == dst[:-1])
        is_torn = is_parallel & (codes[1:] != codes[:-1]) & (np.maximum(codes[1:], codes[:-1]) >= SPLITS["val"])
        if not is_torn.any():
            return
        at = int(is_torn.argmax())
        relation = self._graph.manifest.relations[index]
        one, other = (["none", *SPLITS][code] for code in codes[at : at + 2])
        message = (
            f"the {relation.name!r} edge between {self._name_node(relation.src_type, src[at])} and "
            f"{self._name_node(relation.dst_type, dst[at])} is in two splits, {one} and {other}, so one would give the "
            "other away"
        )
        if self._graph.manifest.undirected:
            message += "; if the two directions are different edges, partition with data.directed=true"
        raise ConfigError(message)

    def _name_node(self, ntype: str, node: int) -> str:
        table = self._graph.nodes(ntype)
        local = self._graph.local_rows(table, np.array([node]))
        return f"{self._graph.user_ids(table, local)[0].as_py()!r:.80}" if len(local) else "a node of another host"
