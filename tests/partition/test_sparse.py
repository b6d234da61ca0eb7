"""Features that are mostly zeros are stored compactly, and read back as they were given."""

from unittest.mock import Mock

import numpy as np
import pytest

from partition.arrays import to_arrow
from partition.errors import DataError
from partition.external.budget import Budget
from partition.external.sparse import FeatureWriter, SparseSpill
from partition.external.workspace import Workspace
from partition.interop import to_dgl
from partition.sparse import SparseRows
from sampling.data import sparse
from sampling.data.shards import ShardedGraph
from tests.graphs import Stored, build, fingerprint, write

ROWS, WIDTH = 1000, 600


def draw_matrix(density, rows=ROWS):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(rows, WIDTH)).astype(np.float16).astype(np.float32)
    matrix = np.where(rng.random(matrix.shape) < density, matrix, 0)
    matrix[::7] = 0
    return matrix


def build_from(folder, matrix, **data):
    ids = np.arange(len(matrix))
    write(folder / "tables", nodes={"id": ids, "feat": to_arrow(matrix)}, edges={"src": ids, "dst": ids[::-1]})
    return build(folder, 3, "hash", **data)


@pytest.mark.parametrize(("density", "dtype", "share"), [(0.02, "float32", 0.05), (0.02, "float16", 0.04)])
@pytest.mark.parametrize("most_decoded", [0, 1 << 26])
def test_sparse_features_take_little_room_and_read_the_same(
    tmp_path, ranks, monkeypatch, density, dtype, share, most_decoded
):
    monkeypatch.setattr(sparse, "MOST_DECODED_BYTES", most_decoded)
    matrix = draw_matrix(density)
    stored = Stored(build_from(tmp_path, matrix, dtype=dtype))
    assert sum(file["size"] for file in stored.manifest["files"].values()) < share * matrix.nbytes
    nodes = stored.nodes()
    expected = matrix[nodes["id"]]
    assert (np.array(nodes["feat"]) == expected).all()
    column = ShardedGraph(str(stored.root), ranks).node_column("node", "feat")
    assert (column.lies_in_place, column.num_local_rows, column.element) == (most_decoded > 0, ROWS, dtype)
    for numbers in (np.random.default_rng(1).integers(ROWS, size=2000), np.empty(0, np.int64)):
        assert (column.take(numbers) == expected[numbers]).all()
        assert (column.rows(numbers)[:].numpy() == expected[numbers]).all()


def test_an_interrupted_build_goes_on_from_its_sparse_rows(tmp_path, monkeypatch):
    matrix = draw_matrix(0.02)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("partition.build.write_store", Mock(side_effect=KeyboardInterrupt))
        build_from(tmp_path, matrix)
    with monkeypatch.context() as patch:
        patch.setattr("partition.ingest.GraphReader.read_nodes", Mock(side_effect=AssertionError))
        resumed = build(tmp_path, 3, "hash")
    assert fingerprint(resumed) == fingerprint(build_from(tmp_path / "straight", matrix))


def test_to_dgl_gives_dense_features(tmp_path):
    pytest.importorskip("dgl")
    matrix = draw_matrix(0.02)
    graph, ids = to_dgl(build_from(tmp_path, matrix))
    assert (graph.ndata["feat"].numpy() == matrix[ids["node"]]).all()


@pytest.mark.parametrize(
    ("densities", "is_sparse"),
    [([0, 1, 1], False), ([0.4, 0, 0], True), ([0.01, 0.01, 0.01], True), ([1, 1, 1], False)],
)
def test_the_form_follows_the_density_of_all_the_rows_and_not_of_the_first(tmp_path, densities, is_sparse):
    work = Workspace(tmp_path / "scratch", Budget(2**32))
    work.budget.chunk_bytes = 50_000
    batches = [draw_matrix(density, 200) for density in densities]
    with work.hold():
        writer = FeatureWriter(work)
        for batch in batches:
            writer.append(batch)
        kept = writer.finish()
        assert isinstance(kept, SparseSpill) == is_sparse
        order = np.random.default_rng(0).permutation(600)
        rows = kept.mapped().to_dense(WIDTH)[order] if is_sparse else kept.mapped()[order]
        assert (rows == np.concatenate(batches)[order]).all()


def test_a_row_of_another_host_has_no_address():
    matrix = draw_matrix(0.02, 10)
    column = sparse.SparseColumn([0, 5, 5, 15], {2: SparseRows.from_dense(matrix)}, WIDTH, matrix.dtype)
    rows = column.rows(np.array([6, 0, 14, 4]))
    assert (rows.addresses != 0).tolist() == [True, False, True, False]
    assert (rows.copy(slice(0, None, 2)) == matrix[[1, 9]]).all()
    for number in (0, 15, -1):
        with pytest.raises(DataError, match="damaged"):
            column.take(np.array([number]))


@pytest.mark.parametrize(("offsets", "index"), [([0, 1], 4), ([0, 2], 0), ([-1, 1], 0)])
def test_damaged_sparse_rows_are_refused(offsets, index):
    with pytest.raises(DataError, match="damaged"):
        SparseRows(np.array(offsets), np.array([index], np.uint16), np.ones(1, np.float32)).to_dense(4)
