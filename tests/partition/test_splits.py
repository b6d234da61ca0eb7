"""A drawn split follows the users' ids."""

import numpy as np
import pytest

from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.errors import DataError
from tests.graphs import Stored
from tests.partition.folders import csv, from_files, ring, save


def drawn(folder, ids, seed=0, parts=1, **data):
    files = {"nodes.csv": csv("id,label", [(i, i % 2) for i in ids]), "edges.csv": f"src,dst\n{ids[0]},{ids[0]}\n"}
    data = DataConfig(dir=str(save(folder / "tables", files)), **data)
    build_store(data, PartitionConfig(parts=parts, method="hash"), str(folder / "store"), seed)
    return Stored(folder / "store").by_id("split:split")


def test_it_does_not_change_with_parts_order_or_further_rows(tmp_path):
    first = drawn(tmp_path / "first", range(2000))
    assert np.bincount(list(first.values())) / 2000 == pytest.approx([0, 0.6, 0.2, 0.2], abs=0.03)
    assert first.items() < drawn(tmp_path / "later", range(2100)[::-1], parts=3).items()


def test_rows_of_data_like_keep_their_split_under_another_seed(tmp_path):
    first = drawn(tmp_path / "first", range(200), seed=1, parts=3)
    fresh = drawn(tmp_path / "fresh", range(50, 300))
    later = drawn(tmp_path / "later", range(50, 300), like=str(tmp_path / "first" / "store"))
    assert all(later[i] == first[i] for i in range(50, 200))
    assert later == drawn(tmp_path / "same-seed", range(50, 300), seed=1) != fresh  # New rows take its seed too.


def test_a_tiny_table_has_a_training_row(tmp_path):
    held_out = [i for i, code in drawn(tmp_path / "all", range(30)).items() if code != 1][:3]
    assert list(drawn(tmp_path / "tiny", held_out).values()).count(1) == 1


def test_masks_are_the_split(tmp_path):
    rows = [(i, i % 2, i < 10, 10 <= i < 20, int(20 <= i < 25), '"0.5,1"') for i in range(30)]
    header = "node_id,label,train_mask,val_mask,test_mask,feat"
    files = {"nodes.csv": csv(header, rows), "edges.csv": csv("src_id,dst_id", ring())}
    stored = from_files(tmp_path, files)
    assert stored.by_id("split:split") == dict(enumerate([1] * 10 + [2] * 10 + [3] * 5 + [0] * 5))
    assert not stored.manifest["node_types"][0]["random_split"]
    with pytest.raises(DataError, match=r"'test_mask': node '30' .* another mask holds it too"):
        from_files(tmp_path, files | {"nodes.csv": files["nodes.csv"] + "30,0,True,False,1,1 2\n"})
