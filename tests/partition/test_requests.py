"""`infer.nodes` and `infer.pairs` are read as the store's tables were."""

import pytest

from partition.config import EdgeTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.ingest.request import read_like_store
from partition.store.reader import Store
from tests.partition.folders import RING, from_files


def opened(tmp_path, files, **data):
    return Store(from_files(tmp_path, files, **data).root).manifest


def request(tmp_path, manifest, text, config=NodeTableConfig, features=None, **keys):
    (tmp_path / "request.csv").write_text(text)
    return read_like_store("infer", config(path=str(tmp_path / "request.csv"), **keys), features, manifest).to_pydict()


def test_ids_stay_text_where_the_stores_did(tmp_path):
    manifest = opened(tmp_path, {"edges.csv": "src,dst\n2101.00010,2101.00003\n"}, verbatim=True)
    for manifest_of_any_age in (manifest, manifest.model_copy(update={"tables": None})):
        assert request(tmp_path, manifest_of_any_age, "id\n2101.00010\n") == {"id": ["2101.00010"]}


@pytest.mark.parametrize("text", [",0\n0,17\n1,23\n", ",id\n5,17\n9,23\n", "17\n23\n", "wanted\n17.0\n23\n"])
def test_a_list_of_ids_as_people_save_it(tmp_path, text):
    assert request(tmp_path, opened(tmp_path, {"edges.csv": RING}), text) == {"id": [17, 23]}


def test_an_index_that_may_be_the_ids_is_asked_about(tmp_path):
    with pytest.raises(DataError, match=r"may be pandas' index or the column '0'; set infer.id"):
        request(tmp_path, opened(tmp_path, {"edges.csv": RING}), ",0\n4,17\n9,23\n")


def test_columns_go_by_the_stores_names_spellings_and_unit(tmp_path):
    files = {"edges.csv": "payer,payee,sent,amount,label\na,b,1600000000,4,0\nb,c,1600000001,-1,1\n"}
    keys = {"src": "payer", "dst": "payee", "time": "sent", "time_unit": "s", "missing": [-1], "fill": "mean"}
    manifest = opened(tmp_path, files, edges={"edge": keys})
    features, text = manifest.relations[0].features, "amount,payee,payer,sent\n-1,a,c,1600000005\n"
    pairs = request(tmp_path, manifest, text, EdgeTableConfig, features)
    assert pairs == {"src": ["c"], "dst": ["a"], "feat": [[4]], "time": [1_600_000_005 * 10**6]}
    assert request(tmp_path, manifest, "payer\nb\n") == {"id": ["b"]}
    assert request(tmp_path, manifest, "id,time\nb,2021-01-01\n")["time"] == [1_609_459_200 * 10**6]


@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [
        ("5", "7.5", 7.5),
        ("2020-01-01", "1600000000", "the store has dates; set infer.time_unit"),
        ("1600000000", "2020-01-01", "the store's times are plain numbers"),
        ("1600000000", "1600000000000", "their unit may differ"),
    ],
)
def test_times_are_in_the_stores_unit_or_are_asked_about(tmp_path, stored, asked, expected):
    manifest = opened(tmp_path, {"edges.csv": f"src,dst,time\n1,2,{stored}\n"})
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            request(tmp_path, manifest, f"id,time\n1,{asked}\n")
    else:
        assert request(tmp_path, manifest, f"id,time\n1,{asked}\n") == {"id": [1], "time": [expected]}
