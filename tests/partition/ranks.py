"""Reads tables on several ranks, and joins the ranks' shares into plain values that can be compared."""

import logging
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

from partition.errors import DataError
from partition.external.budget import Budget
from partition.external.workspace import Workspace
from partition.graph import Graph
from partition.ingest import GraphReader, open_sources
from partition.store.reader import Store
from tests.teams import run_team


def read_shares(size, data, sources=None, resume=False):
    """Returns each rank's share as plain values. `data` may be a list with a config for each rank."""

    def read(team):
        config = data[team.rank] if isinstance(data, list) else data
        work = Workspace(Path(scratch, str(team.rank)), Budget(2**32, 1), team=team)
        (work.folder / "write").mkdir(parents=True)
        with team.fail_together():
            like = Store(config.like) if config.like else None

            def open_reader():
                return GraphReader(work, sources or open_sources(config, work.folder, team), config, like, 0)

            reader = open_reader()
            work.budget.plan(reader.estimate())
            nodes = reader.read_nodes()
            if resume:
                reader, nodes = open_reader(), Graph.model_validate_json(nodes.model_dump_json())
            return _unpack(reader.read_edges(nodes))

    with tempfile.TemporaryDirectory() as scratch:
        return run_team(size, read)


def _unpack(graph):
    """Returns what every rank must agree on, and this rank's rows of each column."""
    agreed = {"tables": [record.model_dump() for record in graph.tables]}
    rows = {}
    for name, nodes in [*graph.nodes.items(), *([("graphs", graph.graphs)] if graph.graphs else [])]:
        agreed[name] = nodes.description.model_dump(), nodes.count, nodes.ids.type, nodes.ids.offsets is None
        rows[name, "id"] = np.array(nodes.ids.mapped().to_pylist(), object)
        rows |= {(name, column): np.array(spill.mapped()) for column, spill in nodes.columns.items()}
        if nodes.sparse_features:
            rows[name, "sparse"] = nodes.sparse_features.mapped().to_dense(nodes.description.features.width)
    for index, edges in enumerate(graph.edges):
        relations = [relation.model_dump() for relation in edges.relations]
        agreed[index] = edges.src_type, edges.dst_type, edges.mirrored, relations
        spills = {"src": edges.src, "dst": edges.dst, "codes": edges.codes, **edges.columns}
        rows |= {(index, column): np.array(spill.mapped()) for column, spill in spills.items() if spill is not None}
    agreed["columns"] = [(key, values.dtype, values.shape[1:]) for key, values in rows.items()]
    return agreed, rows


def join_shares(shares):
    assert all(agreed == shares[0][0] for agreed, _ in shares)
    return shares[0][0], {key: np.concatenate([rows[key] for _, rows in shares]) for key in shares[0][1]}


class _Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = set()

    def emit(self, record):
        self.messages.add(record.getMessage())


def _find_outcome(size, data, **options):
    """Returns the graph and the warnings, or the refusal. Nothing reaches the test's own log."""
    logger = logging.getLogger("partition")
    warnings = _Warnings()
    try:
        with patch.multiple(logger, handlers=[warnings], propagate=False):
            agreed, rows = join_shares(read_shares(size, data, **options))
    except DataError as error:
        return str(error), {}
    return agreed | {"warnings": warnings.messages}, rows


@patch("partition.ingest.shares.LEAST_TEXT_ROWS", 1)  # So that even a file of a few lines is cut.
def compare_ranks(data, sizes=(2, 3), **options):
    """Checks that any number of ranks gives what one does, to the last bit. Returns that: a graph, or a refusal."""
    agreed, rows = _find_outcome(1, data, **options)
    for size in sizes:
        other, other_rows = _find_outcome(size, data, **options)
        assert other == agreed, f"on {size} ranks"
        for key, values in rows.items():
            np.testing.assert_array_equal(other_rows[key], values, err_msg=f"{key} on {size} ranks", strict=True)
    return agreed, rows
