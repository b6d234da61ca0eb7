"""Ways in and out: OGB's folders, torch-geometric and DGL."""

import gzip

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData

from partition.errors import DataError
from partition.interop import from_dgl, from_pyg, to_dgl
from tests.graphs import Stored, awkward_graph, build

X, EDGES = [[0.5, 1], [2, 3], [4, 5]], [(0, 1), (2, 1), (2, 2)]
SPLIT = {"split/time/train": "2", "split/time/valid": "0", "split/time/test": ""}


def ogb(folder, files, **archives):
    for name, text in files.items():
        file = folder / "ogb" / f"{name}.csv.gz"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(gzip.compress("".join(f"{line}\n" for line in text.split()).encode()))
    for name, arrays in archives.items():
        (folder / "ogb" / "raw").mkdir(parents=True, exist_ok=True)
        np.savez_compressed(folder / "ogb" / "raw" / name, **arrays)
    return Stored(build(folder, dir=str(folder / "ogb"), directed=True))


@pytest.mark.parametrize("layout", ["text", "C", "F"])
def test_ogb_node_data(tmp_path, layout):
    if layout == "text":
        raw = {"edge": "0,1 2,1 2,2", "num-node-list": "3", "num-edge-list": "3", "node-feat": "0.5,1 2,3 4,5"}
        raw |= {"node-label": '7 "" 4', "node_year": "2001 2002 2003"}
        stored = ogb(tmp_path, SPLIT | {f"raw/{name}": text for name, text in raw.items()})
    else:
        data = {"edge_index": np.array(np.transpose(EDGES), order=layout), "num_nodes_list": [3], "num_edges_list": [3]}
        data |= {"node_feat": X, "node_year": [[2001], [2002], [2003]]}
        stored = ogb(tmp_path, SPLIT, data=data, **{"node-label": {"node_label": [[7], [np.nan], [4]]}})
    assert stored.edges() == EDGES and stored.by_id("feat") == dict(enumerate(X))
    assert (stored.labels(), stored.by_id("split:split")) == ({0: 7, 1: None, 2: 4}, {0: 2, 1: 0, 2: 1})
    assert stored.by_id("time") == {0: 2001, 1: 2002, 2: 2003}


def test_ogb_typed_data(tmp_path):
    files = {
        "raw/num-node-dict": "author,paper 2,3",
        "raw/triplet-type-list": "author,writes,paper",
        "raw/relations/author___writes___paper/edge": "1,2 0,0",
        "raw/relations/author___writes___paper/num-edge-list": "2",
        "raw/relations/author___writes___paper/edge_reltype": "0 0",
        "raw/node-feat/paper/node-feat": "0.5,1 2,3 4,5",
        "raw/node-label/paper/node-label": "1 0 1",
        "split/time/nodetype-has-split": "author,paper False,True",
        "split/time/paper/train": "1 2",
        "split/time/paper/test": "0",
    }
    stored = ogb(tmp_path, files)
    assert stored.relations() == {"writes": [(0, 0), (1, 2)]} and stored.by_id("feat", "paper") == dict(enumerate(X))
    assert stored.by_id("split:split", "paper") == {0: 3, 1: 1, 2: 1} and sorted(stored.nodes("author")["id"]) == [0, 1]


def test_ogb_graph_data(tmp_path):
    raw = {"edge": "0,1 1,0 2,1", "num-node-list": "2 1 3", "num-edge-list": "1 0 2", "edge-feat": "7 8 9"}
    files = SPLIT | {f"raw/{name}": text for name, text in (raw | {"graph-label": "1,0 ,1 0,0"}).items()}
    stored = ogb(tmp_path, files)
    assert stored.edges("feat") == [(0, 1, [7]), (4, 3, [8]), (5, 4, [9])]
    graphs = pa.concat_tables(stored.files("graphs")).sort_by("id").to_pydict()
    assert (graphs["label"], graphs["split:split"]) == ([[1, 0], [-1, 1], [0, 0]], [2, 0, 1])
    with pytest.raises(DataError, match="has 3 rows, but its 'label' has another number"):
        ogb(tmp_path / "short", files | {"raw/graph-label": "1,0 0,0"})


def plain_data(edges=EDGES):
    masks = {"train_mask": torch.tensor([True, False, False]), "test_mask": torch.tensor([False, False, True])}
    weight = torch.arange(len(edges)).float()
    return Data(torch.tensor(X), torch.tensor(edges).T, y=torch.tensor([1, 0, 1]), edge_weight=weight, **masks)


def test_pyg_data(tmp_path):
    stored = Stored(from_pyg(plain_data(), str(tmp_path), parts=2).root.path)
    assert stored.edges("weight") == [(0, 1, 0), (2, 1, 1), (2, 2, 2)] and stored.by_id("feat") == dict(enumerate(X))
    assert (stored.labels(), stored.by_id("split:split")) == ({0: 1, 1: 0, 2: 1}, {0: 1, 1: 0, 2: 3})
    both = plain_data([(0, 1), (1, 0)])
    assert from_pyg(both, str(tmp_path), overwrite=True).manifest.directed  # The weights differ.
    del both.edge_weight
    assert not from_pyg(both, str(tmp_path), overwrite=True).manifest.directed
    assert Stored(tmp_path).edges() == [(0, 1), (1, 0)]


def test_pyg_typed_data_and_batches(tmp_path):
    data = HeteroData()
    data["user"].num_nodes, data["item"].x = 2, torch.tensor(X)
    data["user", "buys", "item"].update({"edge_index": torch.tensor([[1], [2]]), "edge_attr": torch.ones(1, 2)})
    stored = Stored(from_pyg(data, str(tmp_path / "typed"), directed=False).root.path)
    assert stored.relations() == {"buys": [(1, 2)], "rev_buys": [(2, 1)]} and stored.edges("feat") == [(1, 2, [1, 1])]
    graphs = [Data(torch.tensor(X), torch.tensor(EDGES).T, y=torch.tensor([label])) for label in (0.5, 1.5)]
    stored = Stored(from_pyg(Batch.from_data_list(graphs), str(tmp_path / "set")).root.path)
    assert stored.edges() == EDGES + [(u + 3, v + 3) for u, v in EDGES] and len(stored.by_id("feat")) == 6
    assert pa.concat_tables(stored.files("graphs")).sort_by("id")["label"].to_pylist() == [0.5, 1.5]


def test_a_store_goes_to_dgl_and_back(tmp_path):
    pytest.importorskip("dgl")
    awkward_graph(tmp_path / "tables")
    first = Stored(build(tmp_path, 3))
    graph, ids = to_dgl(first.root)
    names, (src, dst) = ids["node"], graph.edges()
    edges = sorted((names[u], names[v], w) for u, v, w in zip(src, dst, graph.edata["weight"].tolist(), strict=True))
    assert edges == first.edges("weight") and dict(
        zip(names, graph.ndata["feat"].tolist(), strict=True)
    ) == first.by_id("feat")
    second = Stored(from_dgl(graph, str(tmp_path / "again"), parts=2).root.path)
    assert sorted((names[u], names[v], w) for u, v, w in second.edges("weight")) == edges
    for column in ("feat", "label", "split:split"):
        assert {names[i]: value for i, value in second.by_id(column).items()} == first.by_id(column)


def test_typed_and_batched_dgl_graphs(tmp_path):
    dgl = pytest.importorskip("dgl")
    graph = dgl.heterograph({("user", "buys", "item"): ([1], [2]), ("user", "knows", "user"): ([0], [1])})
    graph.nodes["item"].data["feat"] = torch.tensor(X)
    stored = Stored(from_dgl(graph, str(tmp_path / "typed")).root.path)
    assert stored.relations() == {"buys": [(1, 2)], "knows": [(0, 1)]}
    back, ids = to_dgl(stored.root)
    assert back.canonical_etypes == graph.canonical_etypes
    assert back.nodes["item"].data["feat"].tolist() == [X[i] for i in ids["item"]]
    stored = Stored(from_dgl(dgl.batch([graph, graph]), str(tmp_path / "set"), labels=torch.tensor([3, 4])).root.path)
    assert stored.relations()["buys"] == [(1, 2), (3, 5)] and stored.manifest["graphs"]["classes"] == [3, 4]
