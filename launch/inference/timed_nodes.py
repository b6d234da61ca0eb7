"""Writes an embedding and a prediction for each row of a table of ids and times, as of that row's time."""

import numpy as np
import pyarrow as pa

from launch.console import ReportProgress
from launch.inference.embeddings import build_embedding_table
from launch.inference.output import Output, deal_chunks, split_into_shards
from launch.inference.trained import TrainedModel
from sampling.data.times import to_user_times

_ROWS_AT_ONCE = 1 << 12


class TimedNodeWriter:
    """The output keeps the order of the table, in which a node may come many times."""

    def __init__(self, trained: TrainedModel, ntype: str, nodes: np.ndarray, request: pa.Table) -> None:
        """`nodes` has the store's number for each row of the `request`."""
        self.trained = trained
        self.ntype = ntype
        self.nodes = nodes
        self.request = request
        row_bytes = 4 * (trained.width + trained.meta.target.width)
        self._rows_by_shard = split_into_shards(ntype, len(nodes), trained.graph.manifest.parts, row_bytes)
        self.shards = list(self._rows_by_shard)

    def write(self, output: Output, report_progress: ReportProgress) -> None:
        """Writes the shards that are not finished yet. Every rank must call it."""
        graph = self.trained.graph
        table = graph.nodes(self.ntype)
        unfinished = {shard: rows for shard, rows in self._rows_by_shard.items() if shard not in output.finished}
        chunks = deal_chunks(unfinished, min(_ROWS_AT_ONCE, self.trained.predictions_at_once), graph.ranks)
        for num_done, (shard, rows) in enumerate(chunks, 1):
            request = self.request[rows.start : rows.stop]
            nodes = self.nodes[rows.start : rows.stop]
            times = request["time"].to_numpy()
            embeddings = self.trained.embed_as_of(self.ntype, nodes, times)
            if shard:
                keys = {"id": request["id"].cast(graph.id_type(table)), "time": to_user_times(times, graph.manifest)}
                output.write(shard, shard[0], build_embedding_table(self.trained, table, nodes, keys, embeddings))
            report_progress(num_done / len(chunks))
