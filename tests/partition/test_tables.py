"""Tables as people have them: the right graph, or a message that names the cause."""

import gzip
from datetime import date

import pyarrow as pa
import pytest

from partition.errors import DataError
from partition.hashing import hash_ids, split_codes
from tests.graphs import Stored, build, write

EDGES = {"src": ["a"], "dst": ["b"]}
NODES_CSV = "id,x,y,label,split\n1,0.5,2,cat,train\n2,1.5,3,dog,val\n3,2.5,4,,\n"


def from_text(tmp_path, edges, nodes=None, name="edges.csv", node_keys=None, **edge_keys):
    (tmp_path / name).write_bytes(edges if isinstance(edges, bytes) else edges.encode())
    data = {"edges": {"e": {"path": str(tmp_path / name), **edge_keys}}}
    if nodes is not None:
        (tmp_path / "nodes.csv").write_bytes(nodes.encode())
        data["nodes"] = {"n": {"path": str(tmp_path / "nodes.csv"), **(node_keys or {})}}
    return Stored(build(tmp_path, directed=True, **data))


def test_a_dangling_edge_is_named_or_dropped_with_its_weight(tmp_path):
    edges = {"src": list("aab"), "dst": list("bxa"), "weight": [1, 2, 3]}
    write(tmp_path / "tables", nodes={"id": ["a", "b"]}, edges=edges)
    with pytest.raises(DataError, match=r"1 of the 3 .* 'x' in .*edges.parquet"):
        build(tmp_path, directed=True)
    assert not (tmp_path / "store").exists()
    assert Stored(build(tmp_path, directed=True, dangling="drop")).edges("weight") == [("a", "b", 1), ("b", "a", 3)]


@pytest.mark.parametrize(
    "ids", [["007", "7"], [2**53, 2**53 + 1], pa.array([2**63, 2**63 + 1], pa.uint64()), pa.array([-1, 5], pa.int32())]
)
def test_ids_come_back_as_given(tmp_path, ids):
    ids = pa.array(ids)
    write(tmp_path / "tables", nodes={"id": ids}, edges={"src": ids[:1], "dst": ids[1:]})
    stored = Stored(build(tmp_path, directed=True))
    assert stored.edges() == [tuple(ids.to_pylist())]
    assert stored.manifest["node_types"][0]["id_type"] == str(ids.type)


def test_a_padded_id_after_many_integers_stays_text(tmp_path):
    stored = from_text(tmp_path, "src,dst\n" + "".join(f"{i},{i + 1}\n" for i in range(30_000)) + "007,7\n")
    assert ("007", "7") in stored.edges() and len(stored.nodes()["id"]) == 30_002


def test_verbatim_keeps_numbers_as_they_are_written(tmp_path):
    (tmp_path / "edges.csv").write_text("src,dst\n1706.02210,7\n")
    assert Stored(build(tmp_path, dir=str(tmp_path), directed=True, verbatim=True)).edges() == [("1706.02210", "7")]


def test_text_that_only_looks_like_an_integer_id_dangles(tmp_path):
    src = ["7", "07", "-0", "x", "9223372036854775808", "-9223372036854775808"]
    write(tmp_path / "tables", nodes={"id": [7, 0, -(2**63)]}, edges={"src": src, "dst": [0] * 6})
    assert Stored(build(tmp_path, directed=True, dangling="drop")).edges() == [(-(2**63), 0), (7, 0)]


def test_ids_match_across_numbers_and_text(tmp_path):
    write(tmp_path / "tables", nodes={"id": [1, 2]}, edges={"src": ["1"], "dst": [2.0]})
    assert Stored(build(tmp_path, directed=True)).edges() == [(1, 2)]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"id": ["a", None]}, "column 'id': row 2 has no value"),
        ({"id": [1.0, 1.5]}, "row 2 has 1.5; ids are integers or text"),
        ({"id": [1.0, 2.0**60]}, "ids are integers or text"),
        ({"name": ["a", "b"]}, "has no column 'id' .its columns are name.; set data.nodes.node.id"),
        ({"id": ["a", "b"], "feat": [[1.0], [float("nan")]]}, "column 'feat': node 'b'"),
        ({"id": ["a", "b"], "feat": [[1.0], [1e300]]}, "column 'feat': node 'b'"),
        ({"id": ["a", "b"], "feat": [[1.0], None]}, "column 'feat': node 'b'"),
        ({"id": ["a", "b"], "feat": [[1.0], [None]]}, "column 'feat': node 'b'"),
        ({"id": list("abc"), "feat": [[1, 2], [1], [3, 4]]}, "node 'b' .* the other vectors have 2"),
        ({"id": ["a", "b"], "feat": ["1", "red"]}, "node 'b' has 'red'"),
        ({"id": ["a", "b"], "feat": [{"x": 1}, {"x": 2}]}, "column 'feat': its type is struct"),
        ({"id": ["a", "b"], "feat": pa.array([[], []], pa.list_(pa.float32()))}, "column 'feat'"),
        ({"id": ["a", "b"], "split": ["train", "trian"]}, "node 'b' has 'trian'"),
        ({"id": ["a", "b"], "label": [{"x": 1}, {"x": 2}]}, "column 'label': its type is struct"),
    ],
)
def test_bad_cells_are_named(tmp_path, nodes, message):
    write(tmp_path / "tables", nodes=nodes, edges=EDGES)
    with pytest.raises(DataError, match=message):
        build(tmp_path)


def test_an_id_in_two_files_names_both(tmp_path):
    write(tmp_path / "tables" / "nodes", one={"id": ["a", "b"]}, two={"id": ["c", "a"]})
    write(tmp_path / "tables", edges=EDGES)
    with pytest.raises(DataError, match=r"'a' is given more than once, in .*one.parquet and .*two.parquet"):
        build(tmp_path)


@pytest.mark.parametrize("path", ["edges", "edges/*"])
def test_empty_files_and_markers_have_no_effect(tmp_path, path):
    folder = write(tmp_path / "edges", a=EDGES, b={"other": pa.array([], pa.int8())}, c={"src": ["b"], "dst": ["c"]})
    (folder / "_SUCCESS").touch()
    (folder / ".a.parquet.crc").write_bytes(b"\xff")
    stored = Stored(build(tmp_path, directed=True, edges={"e": {"path": str(tmp_path / path)}}))
    assert stored.edges() == [("a", "b"), ("b", "c")]


def test_missing_and_broken_files_are_named(tmp_path):
    with pytest.raises(DataError, match=r"data.edges.e.path: there is no file at .*\*.csv"):
        build(tmp_path, edges={"e": {"path": str(tmp_path / "*.csv")}})
    file = write(tmp_path / "tables", edges=EDGES) / "edges.parquet"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"cannot read .*edges.parquet"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("e.csv", "src,dst\n1,2\n3,1\n"),
        ("e.csv", "1,2\n3,1"),
        ("e.csv", "edge_id,target,source\n0,2,1\n1,1,3\n"),
        ("e.csv", "\ufeff SRC , Dst\r\n1 , 2\r\n\r\n,\r\n3,1\r\n"),
        ("e.csv", "dst,note,src\n2,x,1\n1,,3\n"),
        ("e.csv", "id_1;id_2\n1;2\n3;1\n"),
        ("e.csv", '"source","target"\n"1","2"\n"3","1"\n'),
        ("e.txt", "# Directed graph\r\n# From\tTo\r\n1\t2\r\n# more\r\n3\t1\r\n"),
        ("e [1].txt", "1 2\n3 1\n"),
        ("e.csv.gz", gzip.compress(b"src,dst\n1,2\n3,1\n", mtime=0)),
    ],
)
def test_edge_lists_as_people_save_them(tmp_path, name, text):
    assert from_text(tmp_path, text, name=name).edges() == [(1, 2), (3, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("alice,bob\nbob,carol\n", "set data.edges.e.header to true or false"),
        ("edge_id,citing,cited\n0,1,2\n", "set data.edges.e.src"),
        ("src,dst\n1,2\nTotal,2\n", "row 2 has 'Total'; this seems to be a row of totals"),
        ("name,0,1\na,5,6\n", "set data.edges.e.header"),
        ("src,dst\n1,2\n3\n", "Expected 2 columns, got 1"),
        ("src,dst\n1,2\n3,\n", "row 2 has no value"),
        ('src,dst\n1,"2\n3,4\n', "quote"),
        ("src,dst,weight\n1,2,-1\n", "cannot be negative"),
        ('src,dst,weight\n1,2,"1,234"\n', "decimal point"),
        ("src,dst\n1,2\n3,2.5\n", "row 2 has 2.5; ids are integers or text .data.verbatim=true"),
        ("src,dst\n1,2\n3,1.23457E+11\n", "a spreadsheet seems to have rounded"),
        ("src,dst\né,b\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_unclear_edge_list_is_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        from_text(tmp_path, text)


def test_keys_settle_what_a_file_leaves_open(tmp_path):
    assert from_text(tmp_path, "alice,bob\n#x,#y\n", header=False).edges() == [("#x", "#y"), ("alice", "bob")]
    assert from_text(tmp_path, "alice,bob\nx,y\n", header=True).edges() == [("x", "y")]
    assert from_text(tmp_path, "edge_id,source,target\n0,1,2\n", src="source", dst=2).edges() == [(1, 2)]
    assert from_text(tmp_path, "My graph\n1,2,9\n", skip=1, src=1, weight=2).edges("weight") == [(2, 1, 9)]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (NODES_CSV, {"features": ["x", "y"]}),
        (NODES_CSV.replace(",", ";").replace(".", ","), {"features": ["1..2"]}),
        (NODES_CSV.replace("train", " TRAIN").replace("val", "valid").replace("id,x", "ID, X"), {"features": ["x", 2]}),
        (NODES_CSV.split("\n", 1)[1], {"features": ["1..2"], "label": 3, "split": 4}),
        ('id,feat,label,split\n1,"[0.5, 2]",cat,train\n2,1.5 3,dog,val\n3,"[2.5,4.]",,\n', {}),
    ],
)
def test_node_tables_as_people_save_them(tmp_path, text, keys):
    stored = from_text(tmp_path, "1,2\n", text, node_keys=keys)
    assert stored.by_id("feat") == {1: [0.5, 2], 2: [1.5, 3], 3: [2.5, 4]}
    assert stored.labels() == {1: "cat", 2: "dog", 3: None}
    assert stored.by_id("split:split") == {1: 1, 2: 2, 3: 0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label": "lable"}, "no column 'lable' .its columns are id, x, y, label, split.; set data.nodes.n.label"),
        ({"features": ["1..9"]}, "position 9, but .* has 5 columns"),
        ({"features": ["1..3"]}, "features includes the label column"),
    ],
)
def test_a_wrong_column_is_named(tmp_path, keys, message):
    with pytest.raises(DataError, match=message):
        from_text(tmp_path, "1,2\n", NODES_CSV, node_keys=keys)


def test_whole_floats_are_classes_and_a_missing_split_is_drawn(tmp_path):
    labels = [float(i % 3) for i in range(100)] + [float("nan")] * 10
    write(tmp_path / "tables", nodes={"id": range(110), "label": labels}, edges={"src": [0], "dst": [1]})
    stored = Stored(build(tmp_path))
    assert stored.labels() == {i: i % 3 if i < 100 else None for i in range(110)}
    split = stored.by_id("split:split")
    assert [split[i] for i in range(100)] == split_codes(hash_ids(pa.array(range(100)), 0), (0.6, 0.2, 0.2)).tolist()
    assert not any(split[i] for i in range(100, 110)) and stored.manifest["node_types"][0]["random_split"]


def test_rows_are_normalised_and_zero_rows_stay(tmp_path):
    write(tmp_path / "tables", nodes={"id": list("abc"), "feat": [[1, 3], [0, 0], [-2, 2]]}, edges=EDGES)
    assert Stored(build(tmp_path, normalize="row")).by_id("feat") == {"a": [0.25, 0.75], "b": [0, 0], "c": [-0.5, 0.5]}


def test_edge_data_stays_on_its_edge_and_its_mirror(tmp_path):
    edges = {"src": ["a", "b"], "dst": ["b", "c"], "feat": [[1, 2], [3, 4]], "split": ["train", "test"]}
    write(tmp_path / "tables", edges=edges | {"time": [date(1970, 1, 2), date(1970, 1, 3)]})
    first, second = ([1, 2], 86_400 * 10**6, 1), ([3, 4], 2 * 86_400 * 10**6, 3)
    expected = [("a", "b", *first), ("b", "a", *first), ("b", "c", *second), ("c", "b", *second)]
    assert Stored(build(tmp_path)).edges("feat", "time", "split:split") == expected


def test_a_type_name_cannot_leave_the_output_folder(tmp_path):
    path = str(write(tmp_path, edges=EDGES) / "edges.parquet")
    with pytest.raises(DataError, match="will name a folder"):
        build(tmp_path, edges={"e": {"path": path, "src_type": "../up", "dst_type": "x"}})
