"""Ranks share the reading of every kind of source, and together give what the tables hold.

`folders.from_files` also has three ranks read the small files of the other tests, refusals included.
"""

import csv as csv_module
import gzip
import io
import json
from unittest.mock import Mock

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from partition.config import DataConfig
from partition.errors import DataError
from partition.ingest.features import sentences
from partition.ingest.ids import IdMap
from partition.ingest.text import TextTable
from tests.databases import execute
from tests.graphs import build
from tests.partition.folders import csv, ring, save
from tests.partition.ranks import compare_ranks, join_shares, read_shares

COUNT = 3300
PAIRS = [(row % 500, row * 7 % 499) for row in range(COUNT)]
TABLE = pa.table(dict(zip(("src", "dst"), zip(*PAIRS, strict=True), strict=True)))
TEXT = csv("src,dst", PAIRS)


def configure(folder, files, **data):
    return DataConfig(dir=str(save(folder, files)), directed=True, **data)


def list_edges(rows, table=0, src_type="node", dst_type="node"):
    return list(zip(rows[src_type, "id"][rows[table, "src"]], rows[dst_type, "id"][rows[table, "dst"]], strict=True))


def to_bytes(write):
    sink = io.BytesIO()
    write(sink)
    return sink.getvalue()


def write_arrow(new_writer):
    def write(sink):
        with new_writer(sink, TABLE.schema) as writer:
            writer.write_table(TABLE, 700)

    return to_bytes(write)


def write_quoted(rows):
    text = io.StringIO()
    csv_module.writer(text).writerows(rows)
    return text.getvalue()


NESTED = write_quoted([("src", "dst", "note"), *((u, v, '1,2,"x"\n' * 9) for u, v in PAIRS)])
EDGE_FILES = {
    "csv": {"edges.csv": TEXT},
    "titles and CRLF": {"edges.csv": "\ufeffAn export\r\n\r\n" + TEXT.replace(",", ";").replace("\n", "\r\n")},
    "carriage returns": {"edges.csv": TEXT.replace("\n", "\r")},
    "spaces and comments": {"edges.txt": "# a graph\n" + "".join(f"{u}  {v}\n# next\n" for u, v in PAIRS)},
    "joined files": {"edges.csv": csv("src,dst", PAIRS[:2000]) + csv("src,dst", PAIRS[2000:])},
    "cells that look like rows": {"edges.csv": NESTED},
    "such cells in gzip": {"edges.csv.gz": gzip.compress(NESTED.encode())},
    "quoted cells": {"edges.csv": write_quoted([("src", "dst", "note"), *((u, v, 'a,"b') for u, v in PAIRS)])},
    "gzip": {"edges.csv.gz": gzip.compress(TEXT.encode())},
    "json": {"edges.jsonl": "".join(json.dumps(row) + "\n" for row in TABLE.to_pylist())},
    "row groups": {"edges.parquet": to_bytes(lambda sink: pq.write_table(TABLE, sink, 700))},
    "arrow file": {"edges.arrow": write_arrow(pa.ipc.new_file)},
    "arrow stream": {"edges.arrow": write_arrow(pa.ipc.new_stream)},
    "pairs": {"edges.npy": to_bytes(lambda sink: np.save(sink, PAIRS))},
    "edge_index": {"edges.npy": to_bytes(lambda sink: np.save(sink, np.transpose(PAIRS).copy()))},
    "mixed files": {
        "edges/1.csv": csv("src,dst", PAIRS[:1]),
        "edges/2.parquet": TABLE[1:2000],
        "edges/3.csv": "src,dst\n",
        "edges/10.csv": csv("dst;src", [[f"{v};{u}"] for u, v in PAIRS[2000:]]),
    },
}


@pytest.mark.parametrize("name", EDGE_FILES)
def test_each_of_three_ranks_reads_a_third_of_the_edges(tmp_path, name):
    shares = read_shares(3, configure(tmp_path, EDGE_FILES[name]))
    assert list_edges(join_shares(shares)[1]) == PAIRS
    sizes = np.array([[len(rows[0, "src"]) / COUNT, len(rows["node", "id"]) / 500] for _, rows in shares])
    assert np.abs(sizes - 1 / 3).max() < (0.3 if name == "mixed files" else 0.04)


@pytest.mark.parametrize("name", ["csv", "titles and CRLF", "spaces and comments", "cells that look like rows"])
def test_no_rank_parses_the_text_of_another(tmp_path, monkeypatch, name):
    read_blocks = TextTable._read_blocks
    counts = []

    def count_rows(table, wanted):
        for block in read_blocks(table, wanted):
            counts.append((table._span, len(block[0])))
            yield block

    monkeypatch.setattr(TextTable, "_read_blocks", count_rows)
    read_shares(3, configure(tmp_path, EDGE_FILES[name]))
    in_ranges = [count for span, count in counts if span]
    assert len(in_ranges) == 3 and COUNT <= sum(in_ranges) <= COUNT + 1


@pytest.mark.parametrize("seed", range(8))
def test_cuts_fall_anywhere_among_quotes_and_line_breaks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    cells = ["", 'a"b', '""', '"\n"', '"""\n"""', '"1,2,\r\n3,4,""\n"', '"' + "5,6,7\n" * 30 + '"', '"a,"b"']
    text = '\ufeffThe "title\nsrc,dst,note\n' + "".join(f"{u},{v},{rng.choice(cells)}\n" for u, v in PAIRS[:12])
    _, rows = compare_ranks(configure(tmp_path, {"edges/day=1/0.csv": text}), sizes=(2, 3, 7))
    assert list_edges(rows) == PAIRS[:12]
    assert "row 13 has no value" in compare_ranks(configure(tmp_path, {"edges/day=1/0.csv": text + "1,,\n"}), [5])[0]


@pytest.mark.parametrize("spell", [lambda node: node * 3, "n{}".format], ids=["integers", "text"])
def test_each_rank_holds_a_third_of_the_id_table(tmp_path, monkeypatch, spell):
    edges = [(spell(u), spell(v)) for u, v in PAIRS]
    files = {"nodes.parquet": {"id": [spell(node) for node in range(COUNT)][::-1]}, "edges.csv": csv("src,dst", edges)}
    add = IdMap.add
    maps = set()
    monkeypatch.setattr(IdMap, "add", lambda self, ids: maps.add(self) or add(self, ids))
    assert list_edges(join_shares(read_shares(3, configure(tmp_path, files)))[1]) == edges
    assert 0.3 * COUNT < min(map(len, maps)) <= max(map(len, maps)) < 0.37 * COUNT


@pytest.mark.parametrize("options", [{}, {"configuration": {"delta.enableDeletionVectors": "true"}}])
def test_the_files_of_a_delta_table(tmp_path, options):
    for first in range(0, COUNT, 700):
        deltalake.write_deltalake(tmp_path / "edges", TABLE[first : first + 700], mode="append", **options)
    shares = read_shares(3, configure(tmp_path, {}))
    assert sorted(list_edges(join_shares(shares)[1])) == sorted(PAIRS)
    assert [len(rows[0, "src"]) for _, rows in shares] == [COUNT // 3] * 3


def test_a_symmetric_matrix(tmp_path):
    entries = "".join(f"{node + 1} {node} {node}\n" for node in range(1, 40)) + "3 3 0.5\n"
    matrix = f"%%MatrixMarket matrix coordinate real symmetric\n45 45 40\n{entries}"
    _, rows = compare_ranks(configure(tmp_path, {"edges.mtx": matrix}))
    expected = [(3, 3), *((node + side, node + 1 - side) for node in range(1, 40) for side in (0, 1))]
    assert sorted(list_edges(rows)) == sorted(expected) and len(rows["node", "id"]) == 45
    assert (
        "its size line says 41" in compare_ranks(configure(tmp_path, {"edges.mtx": matrix.replace("5 40", "5 41")}))[0]
    )


def test_a_set_of_graphs_from_ogb(tmp_path):
    raw = {"edge": "0,1 1,0 2,1", "num-node-list": "2 1 3", "num-edge-list": "1 0 2", "graph-label": "1 0 1"}
    raw |= {"node-feat": "0,1 2,3 4,5 6,7 8,9 10,11", "edge-feat": "7 8 9"}
    files = {f"raw/{name}.csv.gz": gzip.compress(text.replace(" ", "\n").encode()) for name, text in raw.items()}
    _, rows = compare_ranks(configure(tmp_path, files), sizes=(2, 4))
    assert list_edges(rows) == [(0, 1), (4, 3), (5, 4)] and rows["node", "graph"].tolist() == [0, 0, 1, 2, 2, 2]
    assert rows["node", "feat"].ravel().tolist() == list(range(12)) and rows["graphs", "label"].tolist() == [1, 0, 1]


def test_graphs_with_no_table_and_an_edge_between_two(tmp_path):
    nodes = csv("id,graph_id", [(f"n{node}", f"g{9 - node // 2}") for node in range(12)])
    _, rows = compare_ranks(configure(tmp_path, {"nodes.csv": nodes, "edges.csv": "src,dst\nn0,n1\nn11,n10\n"}))
    assert rows["graphs", "id"][rows["node", "graph"]].tolist() == [f"g{9 - node // 2}" for node in range(12)]
    refusal, _ = compare_ranks(configure(tmp_path, {"edges.csv": "src,dst\nn0,n1\nn2,n3\nn1,n11\n"}))
    assert "from 'n1' to 'n11'" in refusal


def test_ids_that_are_numbers_on_one_rank_and_text_on_another(tmp_path):
    edges = [*ring(9), ("007", 7), (2**63, "-0"), ("x", -(2**63))]
    files = {"edges/0.parquet": dict(zip(("src", "dst"), zip(*edges[:9], strict=True), strict=True))}
    _, rows = compare_ranks(configure(tmp_path, files | {"edges/1.csv": csv("src,dst", edges[9:])}), sizes=(2, 3, 13))
    assert list_edges(rows) == [(str(u), str(v)) for u, v in edges]


def test_links_pass_times_along_chains_that_cross_the_ranks(tmp_path, database):
    replies = "".join(f"({row}, {row + 1}, NULL), " for row in range(1499)) + "(1499, NULL, 1)"
    execute(
        database,
        "CREATE TABLE posts (id int, time int); INSERT INTO posts VALUES (0, 10), (1, 20);"
        f"CREATE TABLE replies (id int, parent int, post int); INSERT INTO replies VALUES {replies};",
    )
    links = {"parent": "replies", "post": "posts"}
    nodes = {"posts": {"table": "posts"}, "replies": {"table": "replies", "links": links}}
    data = DataConfig(url=database, nodes=nodes, directed=True)
    _, rows = compare_ranks(data, resume=True)
    assert rows["replies", "time"].tolist() == [20] * 1500
    assert list_edges(rows, 0, "replies", "replies") == [(row, row + 1) for row in range(1499)]
    assert [len(rows["replies", "id"]) for _, rows in read_shares(3, data)] == [500] * 3
    data.nodes["posts"].table = "absent"
    assert "cannot read the table 'absent'" in compare_ranks(data)[0]


def write_varied_nodes(folder, ids):
    """Every column has values that only one rank sees."""
    columns = {
        "id": ids,
        "age": [None if node == 85 else node for node in ids],
        "size": [None if node < 5 else node / 4 for node in ids],
        "town": [f"town {node // 20}" for node in ids],
        "tags": [[f"tag {node // 40}", "all"] for node in ids],
        "about": [f"word{node // 10} and common words" for node in ids],
        "label": [f"class {node // 15}" for node in ids],
        "time": [node + (node > 80) / 2 for node in ids],
    }
    edges = csv("src,dst,relation", [(node, node, f"r{node // 25}") for node in ids])
    np.save(save(folder, {"nodes.parquet": columns, "edges.csv": edges}) / "_vectors.npy", np.c_[ids, ids])
    features = ["age", {"column": "size", "fill": "mean"}, "town", "tags", {"column": "about", "encode": "text"}]
    return {"dir": str(folder), "nodes": {"node": {"features": [*features, str(folder / "_vectors.npy")]}}}


def test_encodings_come_from_the_rows_of_all_ranks_or_from_an_earlier_store(tmp_path):
    first = write_varied_nodes(tmp_path / "first", list(range(90)))
    agreed, rows = compare_ranks(DataConfig(**first))
    description = agreed["node"][0]
    age, size, town, tags, about, _ = description["features"]["encodings"]
    assert age["missing_flag"] and size["fill"] == [47 / 4] and len(about["terms"]) == 12
    assert town["categories"] == [f"town {town}" for town in range(5)] and len(tags["categories"]) == 4
    assert description["classes"] == [f"class {label}" for label in range(6)]
    assert [relation["name"] for relation in agreed[0][3]] == ["r0", "r1", "r2", "r3"]
    assert rows["node", "feat"][:, -1].tolist() == list(range(90))

    later = write_varied_nodes(tmp_path / "later", list(range(119, 29, -1)))
    agreed, later_rows = compare_ranks(DataConfig(**later, like=str(build(tmp_path, 2, "hash", **first))))
    assert agreed["node"][0]["features"] == description["features"] and "town 5" in str(agreed["warnings"])
    for column in ("feat", "label", "split:split"):
        np.testing.assert_array_equal(later_rows["node", column][:29:-1], rows["node", column][30:])


def test_a_text_model_sees_the_same_blocks_on_any_number_of_ranks(tmp_path, monkeypatch):
    def embed(texts, **_):
        """A real model's last bits depend on the batch. This one shows the batch outright."""
        return np.array([[len(text), len(texts[0]), len(texts)] for text in texts], np.float32)

    monkeypatch.setattr(sentences, "load_sentence_model", lambda _: Mock(encode=embed, parameters=list))
    monkeypatch.setattr(sentences, "BLOCK_ROWS", 8)
    files = {"nodes.csv": csv("id,t", [(row, "x" * (row + 1)) for row in range(20)]), "edges.csv": "src,dst\n0,1\n"}
    nodes = {"node": {"features": {"column": "t", "encode": "text", "model": "any"}}}
    _, rows = compare_ranks(configure(tmp_path, files, nodes=nodes), sizes=(2, 7))
    assert rows["node", "feat"].tolist() == [[row + 1, row // 8 * 8 + 1, 8 if row < 16 else 4] for row in range(20)]


def replace_lines(text, **lines):
    return "".join(lines.get(f"line{number}", line) + "\n" for number, line in enumerate(text.splitlines(), 1))


NODES = csv("id,age", [(node, 1) for node in range(COUNT, -1, -1)])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"edges.csv": replace_lines(TEXT, line3000="1,2,3")}, "edges.csv, line 3,000 ('1,2,3')"),
        ({"edges.csv": replace_lines(TEXT, line1500="1,", line3000=",2")}, "column 'dst': row 1499 has no value"),
        ({"edges.csv": replace_lines(TEXT, line1500="1,-5", line3000="-6,1")}, "2 of the 3,300 'edge' edges name an"),
        ({"nodes.csv": replace_lines(NODES, line3000="3299,1")}, "the node id 3299 is given more than once"),
        ({"nodes.csv": replace_lines(NODES, line3302="0,old")}, "column 'age': node '0' has 'old'"),
        ({"edges.csv": TEXT.encode() + b"\xff,1\n"}, "edges.csv is not UTF-8 text"),
        ({"nodes.csv": "id;age\n0;1,5\n" + "".join(f"{n};1\n" for n in range(1, COUNT)) + "-1;1.5\n"}, "both decimal"),
    ],
)
def test_a_fault_in_one_share_is_refused_by_all_with_its_place_in_the_whole_file(tmp_path, files, message):
    refusal, _ = compare_ranks(configure(tmp_path, {"nodes.csv": NODES, "edges.csv": TEXT} | files))
    assert message in refusal


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"edges/0.csv": TEXT.replace("\n0,0\n", "\n1,1\n")}, "edges/0.csv differs between ranks 0 and 1"),
        ({"edges/0.csv": TEXT, "edges/1.csv": TEXT}, "rank 1 has edges/1.csv and rank 0 does not"),
        ({"edges/0.csv": TEXT, "nodes.csv": NODES}, "rank 1 has nodes.csv and rank 0 does not"),
        ({}, "rank 0 has edges and rank 1 does not"),
    ],
)
def test_hosts_may_have_copies_of_the_tables_but_not_different_ones(tmp_path, other, message):
    first, copy = (configure(tmp_path / name, {"edges/0.csv": TEXT}) for name in ("first", "copy"))
    assert list_edges(join_shares(read_shares(2, [first, copy]))[1]) == PAIRS
    with pytest.raises(DataError, match=message):
        read_shares(2, [first, configure(tmp_path / "other", other)])


def test_a_disk_that_fails_on_one_rank_stops_them_all(tmp_path, monkeypatch):
    add = IdMap.add

    def fail_on_last_rank(self, ids):
        if self._work.team.rank == 2:
            raise OSError("the disk is gone")
        return add(self, ids)

    monkeypatch.setattr(IdMap, "add", fail_on_last_rank)
    with pytest.raises(DataError, match="the disk is gone"):
        read_shares(3, configure(tmp_path, {"edges.csv": TEXT}))
