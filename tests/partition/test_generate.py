import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from pydantic import ValidationError
from sklearn.linear_model import LogisticRegression

from partition.errors import DataError
from partition.generate import GraphShape, generate
from tests.graphs import snapshot


def generated(folder, seed=0, **shape):
    generate(GraphShape(**shape), str(folder), seed)
    edges = pq.read_table(folder / "edges.parquet")
    return pq.read_table(folder / "nodes.parquet"), edges["src"].to_numpy(), edges["dst"].to_numpy()


@pytest.mark.parametrize(("nodes", "edges", "classes"), [(10, 20, 2), (50, 0, 3), (100, 2000, 10), (5001, 30_000, 7)])
def test_counts_are_exact_with_no_loops_or_repeats(tmp_path, nodes, edges, classes):
    table, src, dst = generated(tmp_path, nodes=nodes, edges=edges, features=5, classes=classes)
    assert table["id"].to_pylist() == list(range(nodes))
    assert str(table["feat"].type).startswith("fixed_size_list") and table["feat"].type.list_size == 5
    assert set(table["label"].to_pylist()) == set(range(classes))
    assert len(src) == len(set(zip(src, dst, strict=True))) == edges
    assert (src < dst).all() and (dst < nodes).all()


def test_the_seed_decides_everything(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        generated(tmp_path / name, seed, nodes=500)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    assert all(
        (tmp_path / "a" / n).read_bytes() != (tmp_path / "c" / n).read_bytes()
        for n in ("nodes.parquet", "edges.parquet")
    )


def test_degrees_are_heavy_tailed_ids_say_nothing_and_labels_need_both(tmp_path):
    table, src, dst = generated(tmp_path, nodes=20_000, edges=200_000, features=16, classes=5)
    degrees = np.bincount(np.r_[src, dst], minlength=20_000)
    assert degrees.max() > 25 * np.median(degrees)
    assert abs(np.corrcoef(degrees, np.arange(20_000))[0, 1]) < 0.03
    assert np.mean(dst - src) == pytest.approx(20_000 / 3, rel=0.05)

    features, labels = np.stack(table["feat"].to_numpy()), table["label"].to_numpy()
    edges = scipy.sparse.csr_array((np.ones(400_000), (np.r_[src, dst], np.r_[dst, src])), (20_000, 20_000))
    neighbour_means = edges @ features / np.maximum(degrees, 1)[:, None]

    def accuracy(x):
        return LogisticRegression(max_iter=500).fit(x[:10_000], labels[:10_000]).score(x[10_000:], labels[10_000:])

    both = accuracy(np.hstack([features, neighbour_means, neighbour_means * (features[:, :1] > 1.25)]))
    assert both > accuracy(features) + 0.3 and both > accuracy(neighbour_means) + 0.1


def test_impossible_shapes_and_foreign_files_are_refused(tmp_path):
    with pytest.raises(ValidationError, match="too dense"):
        GraphShape(nodes=10, edges=100)
    (tmp_path / "edges.parquet").write_text("mine")
    with pytest.raises(DataError, match="was not written by ugnn"):
        generate(GraphShape(nodes=100), str(tmp_path), overwrite=True)
    assert snapshot(tmp_path) == {"edges.parquet": b"mine"}
