"""Which rows train, validate and test; and, in link prediction, which edges are therefore hidden."""

from dataclasses import dataclass

import numpy as np

from launch.errors import ConfigError
from launch.tasks.config import TaskConfig
from partition.manifest import SPLITS, split_column
from partition.mixing import fractions, random_key
from sampling.links import reverse_of
from sampling.shards import ShardedGraph, Table

_RANDOM_SHARES = {"edge": (0.6, 0.2, 0.2), "link": (0.85, 0.05, 0.1)}


@dataclass
class Splits:
    graph: ShardedGraph
    config: TaskConfig
    seed: int
    repeats: bool = False
    """A pair of nodes may be in several splits, as when it meets at several times."""

    @property
    def source(self) -> str:
        config = self.config
        if config.split is None and config.on_edges:
            return f"a random {'/'.join(f'{100 * s:.0f}' for s in _RANDOM_SHARES[config.level])} split of the pairs"
        if self.graph.about(config.tables(self.graph.manifest)[0]).random_split:
            return "a random split, drawn when the store was built"
        return f"fold {config.fold}" if config.split is None else f"the column {config.split!r}"

    def codes(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """Each row's entry of `SPLITS`, or 0."""
        graph, config = self.graph, self.config
        if config.split is not None:
            return graph.column(table, split_column(config.split)).take(rows)
        if config.on_edges:
            return self._drawn(table[1], *graph.ends(table[1], rows))
        folds, known = graph.column(table, "fold").take(rows), graph.about(table).folds
        val = known[(known.index(config.fold or 0) + 1) % len(known)]
        return np.select(
            [folds == config.fold, folds == val, folds >= 0], [SPLITS[s] for s in ("test", "val", "train")]
        )

    def _drawn(self, index: int, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """By the unordered pair, so that an edge, its reverse and its parallel copies stay together."""
        relation, first_of = self.graph.manifest.relations[index], self.graph.first_of
        u, v = src + first_of[relation.src_type], dst + first_of[relation.dst_type]
        chances = fractions(random_key(self.seed), np.minimum(u, v) << 32 | np.maximum(u, v))
        return 1 + np.searchsorted(np.cumsum(_RANDOM_SHARES[self.config.level][:2]), chances)

    def held_out(self, index: int, edges: np.ndarray, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Of all the in-edges of some nodes."""
        graph, split, relation = self.graph, self.config.split, self.graph.manifest.relations[index]
        if split in relation.splits:
            codes = self.codes(graph.edges(index), edges)
            self._check_pairs(index, codes, src, dst)
            return codes >= SPLITS["val"]
        targets = [target for _, target in self.config.tables(graph.manifest)]
        if index not in targets and index not in [reverse_of(graph.manifest, target) for target in targets]:
            return np.zeros(len(edges), bool)
        if split is not None:
            raise ConfigError(f"{relation.name!r} has no column {split!r}, so it would give the held-out edges away")
        return self._drawn(index, src, dst) >= SPLITS["val"]

    def _check_pairs(self, index: int, codes: np.ndarray, src: np.ndarray, dst: np.ndarray) -> None:
        same = (src[1:] == src[:-1]) & (dst[1:] == dst[:-1])
        torn = same & (codes[1:] != codes[:-1]) & (np.maximum(codes[1:], codes[:-1]) >= SPLITS["val"])
        if torn.any() and not self.repeats:
            at, relation = int(torn.argmax()), self.graph.manifest.relations[index]
            one, other = (["none", *SPLITS][code] for code in codes[at : at + 2])
            raise ConfigError(
                f"the {relation.name!r} edge between {self._id(relation.src_type, src[at])} and "
                f"{self._id(relation.dst_type, dst[at])} is in two splits, {one} and {other}, so one would give the "
                "other away"
                + "; if the two directions are different edges, partition with data.directed=true"
                * self.graph.manifest.undirected
            )

    def _id(self, kind: str, node: int) -> str:
        table = self.graph.nodes(kind)
        own = self.graph.here(table, np.array([node]))
        return f"{self.graph.user_ids(table, own)[0].as_py()!r:.80}" if len(own) else "a node of another host"
