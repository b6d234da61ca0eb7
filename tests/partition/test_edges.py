"""The graph that an edge table means, in the shapes and containers that edge tables come in."""

import gzip

import deltalake
import numpy as np
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse

from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.errors import DataError
from partition.ingest.guess import propose
from tests.graphs import Stored, build, snapshot
from tests.partition.folders import RING, csv, from_files, ring, save

PAIRS = ring(first=100)


def both_ways(pairs):
    return sorted([*pairs, *((dst, src) for src, dst in pairs)])


def lines(pairs, delimiter=","):
    return "".join(f"{src}{delimiter}{dst}\n" for src, dst in pairs)


@pytest.mark.parametrize(
    "options", [{}, {"partition_by": "dst"}, {"configuration": {"delta.enableDeletionVectors": "true"}}]
)
def test_a_delta_table_is_read_through_its_log(tmp_path, options):
    folder = tmp_path / "tables" / "edges"
    deltalake.write_deltalake(folder, pa.table({"src": [1, 2, 3], "dst": [2, 2, 1]}), **options)
    deltalake.DeltaTable(folder).delete("src = 2")
    assert from_files(tmp_path, {}).edges() == [(1, 2), (3, 1)]
    with pytest.raises(DataError, match="is a Delta table"):
        build(tmp_path, edges={"e": {"path": f"{folder}/**/*.parquet"}})


@pytest.mark.parametrize(("marker", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")])
def test_other_table_formats_are_refused_by_name(tmp_path, marker, name):
    with pytest.raises(DataError, match=f"{name} table, which is not read"):
        from_files(tmp_path, {"edges/data/0.parquet": {"src": [1], "dst": [2]}, f"edges/{marker}": "{}"})


@pytest.mark.parametrize(
    "files",
    [
        {"edges.csv": "src,dst,time\n1,#N/A,\nNULL,2,1\n1,2,5\n4,NaN,1\nNA,,1\n"},
        {"edges.parquet": {"src": [1, 7], "dst": [2, None], "time": [5, None]}},
        {"edges.parquet": {"src": [1.0, np.nan], "dst": [2, 7], "time": [5, 6]}},
    ],
)
def test_a_missing_end_is_refused_or_dropped_and_counted(tmp_path, caplog, files):
    with pytest.raises(DataError, match=r"an end is missing; data.dangling=drop"):
        from_files(tmp_path, files)
    stored = from_files(tmp_path, files, dangling="drop")
    assert (stored.edges("time"), sorted(stored.nodes()["id"])) == ([(1, 2, 5)], [1, 2])
    assert ("4 of the 5" if "edges.csv" in files else "1 of the 2") in caplog.text


def test_an_id_that_a_node_table_lists_is_not_missing(tmp_path):
    assert from_files(tmp_path, {"nodes.csv": "id\nNA\nZA\n", "edges.csv": "src,dst\nNA,ZA\n"}).edges() == [
        ("NA", "ZA")
    ]


@pytest.mark.parametrize(
    "pairs", [PAIRS, ring()[::-1], ring(), ring()[1:], both_ways(ring()), [(1, 0), *ring()[1:]], [(1, 0)]]
)
def test_pandas_numbered_header_is_asked_about(tmp_path, pairs):
    files = {"edges.csv": csv("0,1", pairs)}
    with pytest.raises(DataError, match=r"set data.edges.edge.header"):
        from_files(tmp_path, files)
    assert from_files(tmp_path, files, edges={"edge": {"header": True}}).edges() == sorted(pairs)


@pytest.mark.parametrize(
    ("files", "data"),
    [
        ({"edges.txt": "\n".join(" ".join(map(str, end)) for end in zip(*PAIRS, strict=True))}, {}),
        ({"edges.csv": csv(",0,1", [(i, *pair) for i, pair in enumerate(PAIRS)])}, {}),
        ({"edges.csv": "sep=,\n" + csv("src,dst", PAIRS)}, {}),
        ({"edges.csv": csv("src,dst,note", [(*pair, "x" * 150_000 * (pair[0] == 100)) for pair in PAIRS])}, {}),
        ({"edges.csv": csv("user_id,friend_id", PAIRS)}, {}),
        ({"edges.csv": csv("src,dst", PAIRS).encode("utf-16")}, {"encoding": "utf-16"}),
    ],
)
def test_shapes_of_an_edge_list(tmp_path, files, data):
    stored = from_files(tmp_path, files, **data)
    assert (stored.edges(), stored.types) == (PAIRS, ["node"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("rows", [0, 10_000])
def test_another_encoding_is_asked_for_and_read(tmp_path, encoding, rows):
    files = {"edges.csv": ("src,dst\n" + "anna,bert\n" * rows + "zoë,émile\n").encode(encoding)}
    with pytest.raises(DataError, match=r"set data.edges.edge.encoding"):
        from_files(tmp_path, files)
    assert from_files(tmp_path, files, encoding=encoding).edges()[-1] == ("zoë", "émile")


def test_short_rows_are_named_and_padded(tmp_path):
    files = {"edges.csv": 'src,dst,split\n1,2,train\n"2",3\n3,1,test\n'}
    with pytest.raises(DataError, match=r"line 3 .*set data.edges.edge.pad_rows=true"):
        from_files(tmp_path, files)
    padded = from_files(tmp_path, files, edges={"edge": {"pad_rows": True}})
    assert padded.edges("split:split") == [(1, 2, 1), (2, 3, 0), (3, 1, 3)]


def test_ends_that_are_named_for_two_things_are_two_types(tmp_path):
    stored = from_files(tmp_path, {"edges.csv": "userId,item_id,rating\n1,1,5\n1,2,3\n"})
    assert {name: sorted(stored.nodes(name)["id"]) for name in stored.types} == {"user": [1], "item": [1, 2]}
    with pytest.raises(DataError, match=r"one type of node or two; set data.edges.edge.src_type"):
        from_files(tmp_path, {"edges.csv": "gene_id,disease_id\n1,1\n"})


def test_files_of_triples_give_relations_and_the_split(tmp_path):
    files = {"train.txt": "a\tnear\tb\nb\tnear\tc\nc\thas\ta\n", "valid.txt": "a\thas\tc\n", "test.txt": "b\thas\ta\n"}
    stored = from_files(tmp_path, files)
    assert [relation["name"] for relation in stored.manifest["relations"]] == ["has", "near"]
    assert stored.edges("split:split") == [("a", "c", 2), ("b", "a", 3), ("c", "a", 1)]
    assert sorted(stored.nodes()["id"]) == ["a", "b", "c"]


def test_triples_of_numbers_are_asked_about(tmp_path):
    with pytest.raises(DataError, match="may be a relation or a destination"):
        from_files(tmp_path, {"edges.txt": "".join(f"{u} {u % 3} {v}\n" for u, v in PAIRS)})


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
def test_matrix_market_is_read_as_scipy_writes_it(tmp_path, symmetry):
    matrix = np.zeros((5, 5))
    matrix[1, 0], matrix[2, 2], matrix[3, 1] = 2, 3, 0.5
    matrix = np.maximum(matrix, matrix.T) if symmetry == "symmetric" else matrix
    (tmp_path / "tables").mkdir()
    scipy.io.mmwrite(tmp_path / "tables" / "edges.mtx", scipy.sparse.coo_array(matrix), symmetry=symmetry)
    stored = from_files(tmp_path, {}, edges={"edge": {"skip": 3}})
    assert stored.edges("weight") == [(u + 1, v + 1, matrix[u, v]) for u, v in np.argwhere(matrix)]
    assert sorted(stored.nodes()["id"]) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("path", "store"),
    [
        (None, ""),
        (None, "edges/s"),
        (None, "nodes_s"),
        ("edges", "edges/s"),
        ("edges/*", "edges/s"),
        ("edges/0.csv", "edges"),
    ],
)
def test_a_store_is_never_written_among_the_tables(tmp_path, path, store):
    before = snapshot(save(tmp_path, {"edges/0.csv": RING}))
    data = DataConfig(dir=str(tmp_path)) if path is None else DataConfig(edges={"e": {"path": f"{tmp_path}/{path}"}})
    with pytest.raises(DataError, match="would be written among the tables"):
        build_store(data, PartitionConfig(parts=1), str(tmp_path / store))
    assert snapshot(tmp_path) == before
    build_store(data, PartitionConfig(parts=1), str(tmp_path / "beside"))
    assert Stored(tmp_path / "beside").manifest["node_types"][0]["bounds"] == [0, 30]


@pytest.mark.parametrize(
    ("above", "delimiter", "pairs"),
    [
        ("# FromNodeId\tToNodeId\n", "\t", ring()),
        ("", " ", ring()),
        ("", ", ", ring()),
        ("", ",", both_ways(ring())),
        ("", "\t", both_ways(ring(20_000))),
    ],
)
def test_a_first_edge_of_0_1_needs_no_key_where_the_file_settles_it(tmp_path, above, delimiter, pairs):
    assert from_files(tmp_path, {"edges.txt": above + lines(pairs, delimiter)}).edges() == pairs


def test_reverses_in_the_first_rows_alone_do_not_settle_a_numbered_header(tmp_path):
    with pytest.raises(DataError, match=r"set data.edges.edge.header"):
        from_files(tmp_path, {"edges.csv": lines([*both_ways(ring(20_000)), (20_000, 5)])})


def test_a_raw_file_of_ogb_has_no_numbered_header(tmp_path):
    files = {"edge.csv.gz": lines(ring()), "num-edge-list.csv.gz": "30\n"}
    raw = save(tmp_path / "raw", {name: gzip.compress(text.encode()) for name, text in files.items()})
    store = build(tmp_path, 1, "hash", edges={"e": {"path": str(raw / "edge.csv.gz")}}, directed=True)
    assert Stored(store).edges() == ring()


def test_a_node_tables_numbered_header_is_asked_about(tmp_path):
    files = {"nodes.csv": csv("0,1", [(1, 0), (2, 1), (3, 1)]), "edges.csv": "src,dst\n1,2\n"}
    with pytest.raises(DataError, match=r"set data.nodes.node.header"):
        from_files(tmp_path, files)


def test_a_proposal_asks_about_a_numbered_header(tmp_path):
    save(tmp_path, {"follows.csv": csv("0,1", ring()[1:])})
    (table,) = propose(str(tmp_path), DataConfig()).tables
    assert (table.role, table.keys["header"]) == ("edges", None)


@pytest.mark.parametrize("pad_rows", [False, True])
def test_padding_drops_no_row_that_starts_with_a_hash(tmp_path, pad_rows):
    files = {"edges.csv": "#,src,dst\n1,a,b\n%,b,c\n# 3,c,a\n"}
    stored = from_files(tmp_path, files, edges={"edge": {"pad_rows": pad_rows}})
    assert stored.edges() == [("a", "b"), ("b", "c"), ("c", "a")]
