"""Features, labels, relations and sets of graphs, against values worked by hand."""

import numpy as np
import pyarrow as pa
import pytest

from partition.errors import DataError
from partition.store.reader import Store
from tests.graphs import Stored, build, write

NAN = float("nan")


def of_nodes(folder, columns, data=None, **keys):
    """A store of the nodes a, b, c. `columns` is a table's, or the text of a CSV file."""
    write(folder, edges={"src": ["a"], "dst": ["b"]})
    if isinstance(columns, str):
        path = folder / "nodes.csv"
        path.write_text(columns)
    else:
        path = write(folder, nodes={"id": list("abc"), **columns}) / "nodes.parquet"
    tables = {"nodes": {"n": {"path": str(path), **keys}}, "edges": {"e": {"path": str(folder / "edges.parquet")}}}
    return Stored(build(folder, **tables, **(data or {})))


def column(stored, name):
    return [stored.by_id(name)[node] for node in "abc"]


FEATURES = [
    {"column": "age", "fill": "mean"},
    {"column": "city", "encode": "categorical"},
    {"column": "tags", "encode": "multi_hot", "separator": "|"},
]


@pytest.mark.parametrize(
    "columns",
    [
        {"age": [10, None, 30], "city": ["Rome", None, "Oslo"], "tags": [["x", "y z"], [], ["y z"]]},
        {
            "age": [10, np.inf, 30],
            "city": pa.array(["Rome", "", "Oslo"]).dictionary_encode(),
            "tags": ["x|y z", None, "y z"],
        },
        "id,age,city,tags\na,10,Rome,x | y z\nb,N/A,,\nc,30,Oslo,y z|\n",
        'id;age;city;tags\na;10,0;Rome;[\'x\', \'y z\']\nb;;;[]\nc;30,0;Oslo;"[""y z""]"\n',
    ],
)
def test_categories_and_fills(tmp_path, columns):
    stored = of_nodes(tmp_path, columns, features=FEATURES)
    assert column(stored, "feat") == [[10, 0, 1, 1, 1], [20, 0, 0, 0, 0], [30, 1, 0, 0, 1]]


@pytest.mark.parametrize(
    ("fill", "expected"), [(9, [[1, 9, 3], [5, 2, 9], [9, 9, 9]]), ("mean", [[1, 2, 3], [5, 2, 3], [3, 2, 3]])]
)
def test_a_fill_completes_vectors(tmp_path, fill, expected):
    assert column(of_nodes(tmp_path, {"feat": [[1, NAN, 3], [5, 2], None]}, {"fill": fill}), "feat") == expected


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"feat": ["1", "red", "2"]}, {"fill": 0}, "node 'b' has 'red'"),
        ({"feat": [NAN] * 3}, {"fill": "mean"}, "no value to take the mean of"),
        ({"t": ["x,y", "x", "y"]}, {"features": {"column": "t", "encode": "multi_hot"}}, "'x,y'; say what separates"),
        ("id;x;y\na;0,5;1.234\nb;1;2\n", {"features": ["x", "y"]}, "both decimal commas and points"),
        ("id,label\na,cat\nb,Cat\n", {}, "has both 'Cat' and 'cat'; spell them alike .data.verbatim=true"),
        ("id,label\na,caf\xe9\nb,cafe\u0301\n", {}, "has both 'cafe.*' and 'caf.*'"),
        ({"pos": ["noun", "verb", "noun"]}, {}, 'does not hold positions; `pos: ""`'),
        ({"label": [1.0, np.inf, 0.5]}, {}, "node 'b' has inf"),
        ({"label": [[0.5], [0.5, 1], None]}, {}, "neither numbers nor"),
    ],
)
def test_what_cannot_be_encoded_is_named(tmp_path, columns, keys, message):
    with pytest.raises(DataError, match=message):
        of_nodes(tmp_path, columns, **keys)


def test_half_floats_are_stored_unless_they_overflow(tmp_path):
    stored = of_nodes(tmp_path, {"feat": [0.1, -2, 60_000]}, {"dtype": "float16"})
    assert stored.files("nodes")[0]["feat"].type.value_type == pa.float16()
    assert column(stored, "feat") == [[float(np.float16(0.1))], [-2], [60_000]]
    with pytest.raises(DataError, match=r"node 'c' has 70000; data.dtype=float16"):
        of_nodes(tmp_path, {"feat": [0, 1, 70_000]}, {"dtype": "float16"})


def test_like_keeps_the_meaning_of_every_feature_and_class(tmp_path):
    today = {
        "age": [1, None, 3],
        "city": ["Rome", "Oslo", "Rome"],
        "tags": ["x", "y", "x"],
        "label": ["no", "yes", "no"],
    }
    like = {"like": str(of_nodes(tmp_path / "today", today, {"normalize": "row"}, features=FEATURES).root)}
    later = {
        "age": [None, 7, 0],
        "city": ["Rome", "Bern", None],
        "tags": ["y|z", "y", ""],
        "label": ["yes", "maybe", None],
    }
    stored = of_nodes(tmp_path / "later", later, like, features=["age", "city", "tags"])
    assert column(stored, "feat") == [[0.5, 0, 0.25, 0, 0.25], [0.875, 0, 0, 0, 0.125], [0] * 5]
    assert (stored.manifest["node_types"][0]["classes"], column(stored, "label")) == (
        ["no", "yes", "maybe"],
        [1, 2, -1],
    )
    with pytest.raises(DataError, match=r"differ from those of data.like: the feature column 'city'"):
        of_nodes(tmp_path / "later", later, like, features=["age", "tags"])


@pytest.mark.parametrize(
    ("columns", "keys", "kind", "classes", "expected"),
    [
        ({"label": [["y", "x"], [], None]}, {}, "multi", ["x", "y"], [[1, 1], [0, 0], [-1, -1]]),
        ({"label": [[5, 2], [2, 7], [7, 5]]}, {}, "multi", [2, 5, 7], [[1, 1, 0], [1, 0, 1], [0, 1, 1]]),
        ({"label": [[0, 1], [1, None], None]}, {}, "multi", [0, 1], [[0, 1], [1, -1], [-1, -1]]),
        ('id,label\na,"[0, 1]"\nb,[1 1]\nc,\n', {}, "multi", [0, 1], [[0, 1], [1, 1], [-1, -1]]),
        ("id,label\na,y|x\nb,x\nc,\n", {"label_separator": "|"}, "multi", ["x", "y"], [[1, 1], [1, 0], [-1, -1]]),
        ("id,p,q\na,1,0\nb,,TRUE\nc,0,0\n", {"label": ["p", "q"]}, "multi", ["p", "q"], [[1, 0], [-1, 1], [0, 0]]),
        ("id,p,q\na,1,5\nb,2,6\nc,0,0\n", {"label": "1..2"}, "number", [], [[1, 5], [2, 6], [0, 0]]),
        ("id;label\na;1,5\nb;2\nc;-1\n", {}, "number", [], [1.5, 2, -1]),
        ("id,label\na,10\nb,NA\nc,9.0\n", {}, "class", [9, 10], [1, -1, 0]),
        ("id,label\na,EU\nb,NA\nc,01\n", {"label_kind": "class"}, "class", ["01", "EU", "NA"], [1, 2, 0]),
        ("id,label\na,True\nb,false\nc,TRUE\n", {}, "class", [False, True], [1, 0, 1]),
        ({"label": ["10", "9", "9"]}, {}, "class", ["10", "9"], [0, 1, 1]),
    ],
)
def test_labels(tmp_path, columns, keys, kind, classes, expected):
    stored = of_nodes(tmp_path, columns, **keys)
    (schema,) = stored.manifest["node_types"]
    assert (schema["label"], schema["classes"], column(stored, "label")) == (kind, classes, expected)


def test_a_relation_column_equals_a_table_for_each_relation(tmp_path):
    rows = {"src": [1, 2, 3], "dst": [2, 3, 1], "weight": [4, 5, 6]}
    write(tmp_path / "one" / "tables", edges=rows | {"relation": ["b", "a", "b"]})
    table = pa.table(rows)
    write(tmp_path / "two" / "tables", edges_node__a__node=table.take([1]), edges_node__b__node=table.take([0, 2]))
    one, two = (Store(build(tmp_path / name)) for name in ("one", "two"))
    assert one.manifest.fingerprint == two.manifest.fingerprint
    assert Stored(one.root.path).relations() == {
        "a": [(2, 3)],
        "b": [(1, 2), (3, 1)],
        "rev_a": [(3, 2)],
        "rev_b": [(1, 3), (2, 1)],
    }


def a_set(folder, **changes):
    rng = np.random.default_rng(0)
    owner = rng.integers(40, size=500)
    pairs = np.array([rng.choice(np.flatnonzero(owner == graph), 2) for graph in rng.choice(owner, 1500)])
    tables = {
        "nodes": {
            "id": range(500),
            "graph_id": [f"g{graph}" for graph in owner],
            "pos": [[i, 0, 1] for i in range(500)],
        },
        "edges": {"src": pairs[:, 0], "dst": pairs[:, 1]},
        "graphs": {"graph_id": [f"g{i}" for i in range(41)], "label": np.arange(41) + 0.5, "fold": np.arange(41) % 3},
    }
    write(folder / "tables", **{name: table for name, table in (tables | changes).items() if table})
    return owner


@pytest.mark.parametrize("table", [True, False])
def test_graphs_of_a_set_stay_whole(tmp_path, table):
    owner = a_set(tmp_path, **({} if table else {"graphs": None}))
    stored = Stored(build(tmp_path, 4))
    graphs = pa.concat_tables(stored.files("graphs")).to_pydict()
    assert {node: graphs["id"][graph] for node, graph in stored.by_id("graph").items()} == {
        i: f"g{g}" for i, g in enumerate(owner)
    }
    assert stored.by_id("pos") == {i: [i, 0, 1] for i in range(500)}
    bounds, numbers = stored.manifest["graphs"]["bounds"], stored.nodes()["graph"]
    assert numbers == sorted(numbers) and stored.manifest["relations"][0]["cut"] == 0
    for part, nodes in enumerate(stored.files("nodes")):
        assert 100 < len(nodes) <= 137 and set(nodes["graph"].to_pylist()) <= set(range(*bounds[part : part + 2]))
    if table:
        assert dict(zip(graphs["id"], graphs["label"], strict=True)) == {f"g{i}": i + 0.5 for i in range(41)}
        assert stored.manifest["graphs"]["folds"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edges": {"src": [0], "dst": [1]}}, "the edge from 0 to 1 in .* joins two graphs"),
        ({"graphs": {"graph_id": ["g0"]}}, "names the graph 'g34', which is not in the graph table"),
        ({"graphs": {"graph_id": ["g0", "g0"]}}, "the graph id 'g0' is given more than once"),
        ({"nodes": {"id": range(500)}}, "every node needs a graph_id"),
    ],
)
def test_a_broken_set_is_refused(tmp_path, changes, message):
    a_set(tmp_path, **changes)
    with pytest.raises(DataError, match=message):
        build(tmp_path)
