"""What each column is taken for: features, labels, and never both."""

import logging

import numpy as np
import pyarrow as pa
import pytest

from partition.errors import DataError
from partition.store.reader import Store
from partition.store.summary import summarize
from tests.partition.folders import RING, csv, from_files

IDS = np.arange(300)
RNG = np.random.default_rng(0)


def of_nodes(folder, columns, **data):
    """Nodes from 0, with these columns or with this text."""
    nodes = {"nodes.csv": columns} if isinstance(columns, str) else {"nodes.parquet": {"id": IDS, **columns}}
    return from_files(folder, nodes | {"edges.csv": "src,dst\n0,1\n"}, **data)


def feature_names(schema):
    return [encoding["column"] for encoding in (schema["features"] or {"encodings": []})["encodings"]]


def test_plain_columns_are_features_and_the_log_lists_every_column(tmp_path, caplog):
    features = {"age": IDS % 70, "paid": IDS % 7 == 0, "vector": [[i, 1] for i in IDS], "city": [*"xyz"] * 100}
    others = {"teamId": IDS % 5, "name": [*"ab"] * 150, "Unnamed: 0": IDS, "bio": [f"text {i}" for i in IDS]}
    with caplog.at_level(logging.INFO):
        stored = of_nodes(tmp_path, features | others | {"label": IDS % 4, "kind": [*"pqrs"] * 75, "time": IDS})
    assert stored.by_id("feat")[77] == [7, 1, 77, 1, 0, 0, 1]
    rows = summarize(Store(stored.root))["columns"]
    uses = {name: (row["used_as"], row["note"]) for row in rows for name in row["columns"]}
    assert [name for name, (use, _) in uses.items() if use == "features"] == list(features)
    assert {name for name, (use, _) in uses.items() if use == "left out"} == {*others, "kind"}
    assert (uses["kind"][1], uses["time"]) == ("it repeats the label", ("time", "from 0 to 299"))
    assert all(name in caplog.messages[-2] for name in [*features, *others, "from 0 to 299"])


def test_a_table_with_feat_or_built_like_another_keeps_its_features(tmp_path):
    assert feature_names(of_nodes(tmp_path, {"feat": IDS, "z": IDS}).manifest["node_types"][0]) == ["feat"]
    first = of_nodes(tmp_path / "first", {"age": IDS, "city": [*"xyz"] * 100})
    later = of_nodes(tmp_path / "later", {"new": IDS, "city": [*"zzz"] * 100, "age": IDS}, like=str(first.root))
    assert later.by_id("feat")[5] == [5, 0, 0, 1]


def test_a_column_that_the_config_ignores_is_no_feature(tmp_path):
    stored = of_nodes(tmp_path, {"time": IDS, "pos": IDS, "weight": IDS}, nodes={"node": {"time": "", "pos": ""}})
    assert feature_names(stored.manifest["node_types"][0]) == ["weight"]


def test_copies_of_a_label_are_found_however_its_rows_are_sorted(tmp_path):
    ids = np.arange(40_000)
    late = ids >= 35_000
    nodes = {"id": ids, "label": late, "status": np.where(late, "gone", "here"), "member": ids >= 30_000}
    stored = from_files(tmp_path, {"nodes.parquet": nodes, "edges.csv": RING})
    assert feature_names(stored.manifest["node_types"][0]) == ["member"]


@pytest.mark.parametrize("label", ["weight", "rating"])
def test_a_label_is_never_also_an_input(tmp_path, label):
    rating, amount = RNG.uniform(1, 5, (2, 300))
    edges = {"src": IDS, "dst": IDS, "weight": rating, "rating": rating, "logged": np.log(rating), "amount": amount}
    (relation,) = from_files(tmp_path, {"edges.parquet": edges}, edges={"edge": {"label": label}}).manifest["relations"]
    assert (relation["columns"], feature_names(relation)) == (["label", "feat"], ["amount"])


@pytest.mark.parametrize("role", ["weight", "time", "relation", "feat"])
def test_a_label_under_an_inputs_name_is_the_label_alone(tmp_path, role):
    files = {"edges.csv": f"src,dst,{role}\n1,2,1\n2,3,2\n"}
    (relation,) = from_files(tmp_path, files, edges={"edge": {"label": role}}).manifest["relations"]
    assert relation["columns"] == ["label"]
    with pytest.raises(DataError, match=r"is the label|includes the label"):
        from_files(tmp_path, files, edges={"edge": {"label": role, role.replace("feat", "features"): role}})


@pytest.mark.parametrize(
    ("labels", "data", "kind", "classes"),
    [
        (RNG.integers(50_000, 900_000, 300), {}, "number", []),
        (IDS % 40, {}, "class", list(range(40))),
        (IDS % 3 * 100, {}, "class", [0, 100, 200]),
        (18 + IDS % 60, {"label_kind": "number"}, "number", []),
        (18 + IDS % 60, {"label_kind": "class"}, "class", list(range(18, 78))),
        (IDS % 2 * 2 - 1, {}, "class", [-1, 1]),
        (IDS % 3 - 1, {"missing": [-1]}, "class", [0, 1]),
        (IDS % 3 - 1, {"label_kind": "class"}, "class", [-1, 0, 1]),
        ([[i % 2] for i in IDS], {}, "class", [0, 1]),
        ([[i % 3 - 1.0] for i in IDS], {"missing": [-1]}, "class", [0, 1]),
        ([f"Town {i}" for i in IDS], {}, None, []),
    ],
)
def test_the_kind_of_a_label(tmp_path, labels, data, kind, classes):
    (nodes,) = of_nodes(tmp_path, {"label": labels}, **data).manifest["node_types"]
    assert (nodes["label"], nodes["classes"]) == (kind, classes)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (18 + IDS % 60, "may be classes or amounts; set data.label_kind"),
        (IDS % 3 - 1, "has -1, which may mean that a row has no label. If so, list it in data.missing"),
        (["cat", "dog", "NA"] * 100, "has 'NA', which may mean"),
        (["1", "2", "unknown"] * 100, "has 'unknown', which may mean"),
        ([f"Town {min(i, 290)}" for i in IDS], "seem to be names"),
    ],
)
def test_an_unclear_label_is_asked_about(tmp_path, labels, message):
    with pytest.raises(DataError, match=message):
        of_nodes(tmp_path, {"label": labels})


@pytest.mark.parametrize(("word", "data"), [("NA", {}), ("nan", {}), ("\\N", {}), ("unknown", {"missing": "unknown"})])
def test_no_value_is_no_class(tmp_path, word, data):
    stored = of_nodes(tmp_path, csv("id,label", [(0, 1), (1, word), (2, 2)]), **data)
    assert stored.labels() == {0: 1, 1: None, 2: 2}


def test_a_typo_among_numbers_is_named_with_the_key_for_missing_values(tmp_path):
    text = "id,year\n0,1995\n1,unknwon\n2,1991\n"
    with pytest.raises(DataError, match=r"'year': node '1' has 'unknwon'; [^`]*`missing`[^`]*$"):
        of_nodes(tmp_path, text, fill="mean")
    stored = of_nodes(tmp_path, text, fill="mean", missing=[1995], nodes={"node": {"missing": ["unknwon"]}})
    assert stored.by_id("feat") == {0: [1995], 1: [1993], 2: [1991]}


@pytest.mark.parametrize("income", ["1\xa0{}00", "${}00", "{}%"])
def test_numbers_in_another_spelling_are_not_left_out_as_text(tmp_path, income):
    with pytest.raises(DataError, match="column 'income': node '0'"):
        of_nodes(tmp_path, csv("id,income", [(i, income.format(i)) for i in range(10)]))


def test_the_types_that_other_tools_write(tmp_path):
    uuids = pa.array([bytes(range(16)), b"\xff" * 16], pa.binary(16))
    vectors = [
        {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]},
        {"type": 0, "size": 3, "indices": [2], "values": [5.0]},
    ]
    labels = pa.DictionaryArray.from_arrays(pa.array([1, 0], pa.uint32()), pa.array(["x", "y"], pa.string_view()))
    nodes = pa.table({"id": pa.ExtensionArray.from_storage(pa.uuid(), uuids), "feat": vectors, "label": labels})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, nodes.schema) as writer:
        writer.write_table(nodes)
    files = {"nodes.arrow": sink.getvalue().to_pybytes(), "edges.parquet": {"src": uuids[:1], "dst": uuids[1:]}}
    stored = from_files(tmp_path, files)
    one, other = "00010203-0405-0607-0809-0a0b0c0d0e0f", "ffffffff-ffff-ffff-ffff-ffffffffffff"
    assert (stored.edges(), stored.labels()) == ([(one, other)], {one: "y", other: "x"})
    assert stored.by_id("feat") == {one: [1, 2, 3], other: [0, 0, 5]}


@pytest.mark.parametrize("rows_per_file", [9000, 10])
def test_classes_that_take_turns_are_not_taken_for_names(tmp_path, rows_per_file):
    rows = [(row, f"class {row % 3000}") for row in range(9000)]
    files = {"nodes/0.csv": csv("id,label", rows[:rows_per_file]), "nodes/1.csv": csv("id,label", rows[rows_per_file:])}
    assert from_files(tmp_path, files | {"edges.csv": RING}).labels() == dict(rows)


def test_names_of_which_a_few_come_again_are_no_label(tmp_path):
    nodes = csv("id,label", [(row, f"person {row % 2950}") for row in range(3000)])
    assert "label" not in from_files(tmp_path, {"nodes.csv": nodes, "edges.csv": RING}).nodes()


def test_a_label_of_an_earlier_store_stays_one_where_no_two_rows_share_it(tmp_path):
    def build_rows(folder, count, **data):
        nodes = csv("id,label", [(row, f"class {row % 30}") for row in range(count)])
        return from_files(folder, {"nodes.csv": nodes, "edges.csv": RING}, **data)

    earlier = build_rows(tmp_path / "earlier", 90)
    assert build_rows(tmp_path, 30, like=str(earlier.root)).labels() == {row: f"class {row}" for row in range(30)}
