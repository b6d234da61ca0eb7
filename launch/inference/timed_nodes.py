"""Writes an embedding and a prediction for each row of a table of ids and times, as of that row's time."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from launch.inference.embeddings import build_embedding_table
from launch.inference.output import Output, Shard, rows_of_a_shard
from launch.inference.trained import Trained
from sampling.data.times import to_user_times

_ROWS_AT_ONCE = 1 << 12


class TimedNodes:
    """The output keeps the order of the table, in which a node may come many times."""

    def __init__(self, trained: Trained, ntype: str, nodes: np.ndarray, request: pa.Table) -> None:
        """`nodes` has the store's number for each row of the `request`."""
        self.trained = trained
        self.ntype = ntype
        self.nodes = nodes
        self.request = request
        size = rows_of_a_shard(
            len(nodes), trained.graph.manifest.parts, 4 * (trained.width + trained.meta.target.width)
        )
        starts = range(0, len(nodes), size)
        self._rows: dict[Shard, range] = {
            (f"{ntype}/{number:05d}",): range(len(nodes))[start : start + size] for number, start in enumerate(starts)
        }
        self.shards: list[Shard] = list(self._rows)

    def write(self, output: Output, watch: Callable[[float], None]) -> None:
        """Collective."""
        trained, graph, ranks = self.trained, self.trained.graph, self.trained.graph.ranks
        unfinished = [shard for shard in self.shards if shard not in output.finished]
        chunks = [
            (shard, self._rows[shard][start : start + _ROWS_AT_ONCE])
            for shard in unfinished[ranks.rank :: ranks.size]
            for start in range(0, len(self._rows[shard]), _ROWS_AT_ONCE)
        ]
        chunks = ranks.main.pad_to_longest(chunks, ((), range(0)))
        table = graph.nodes(self.ntype)
        for done, (shard, rows) in enumerate(chunks, 1):
            given = self.request[rows.start : rows.stop]
            nodes, times = self.nodes[rows.start : rows.stop], given["time"].to_numpy()
            embeddings = trained.embed_as_of(self.ntype, nodes, times)
            if shard:
                ids = given["id"].cast(graph.id_type(table))
                keys = {"id": ids, "time": to_user_times(times, graph.manifest)}
                output.write(shard, shard[0], build_embedding_table(trained, table, nodes, keys, embeddings))
            watch(done / len(chunks))
