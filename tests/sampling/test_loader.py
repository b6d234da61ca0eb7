"""Epochs, shuffling, prefetching, and the ownership of parts."""

import shutil
import threading
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from partition.errors import DataError
from sampling.distributed.ownership import assign_parts
from sampling.distributed.ranks import JobError
from sampling.kernels import permutation_slice
from sampling.loader import prefetch
from sampling.neighbors.needs import Needs
from sampling.samplers import Demands, NeighborSampler, SamplerConfig
from tests.graphs import Stored, build, write
from tests.sampling.sampled import loaders_for


def loader(store, ranks, *arguments):
    return loaders_for(store, ranks, "train.batch_size=100", "model.name=gat", *arguments).build("test", ranks.main)


def test_an_epoch_has_each_example_once_in_mixed_batches(store, ranks):
    nodes = Stored(store).nodes()
    batches = loader(store, ranks)
    expected = np.flatnonzero(np.array(nodes["split:split"]) == 3)
    epochs = [
        [batches.batch(epoch * batches.steps_per_epoch + i) for i in range(batches.steps_per_epoch)] for epoch in (0, 1)
    ]
    for epoch in epochs:
        assert sorted(np.concatenate([batch.seeds["node"] for batch in epoch])) == expected.tolist()
        assert {len(batch.seeds["node"]) for batch in epoch[:-1]} == {100}
    first = epochs[0][0]
    # A part is a community, and so nearly a class: a batch taken in order would have one label.
    assert np.bincount(first.labels).max() < 45
    assert first.labels.tolist() == [nodes["label"][node] for node in first.seeds["node"]]
    assert first.features["node"].tolist() == [nodes["feat"][node] for node in first.inputs["node"]]
    for other in (epochs[1][0], loader(store, ranks, "seed=1").batch(0)):
        assert len(set(first.seeds["node"]) & set(other.seeds["node"])) < 25


def test_the_full_loader_sums_over_every_node_but_trains_on_examples(store, ranks):
    batches = loader(store, ranks, "sampler.name=full", "model.name=sgformer")
    batch = batches.batch(5)
    assert len(batch.seeds["node"]) == 1500 and len(batch.blocks[0].edges.sources) == 18_000
    assert batch.seeds["node"][batch.targets.numpy()].tolist() == batches.schedule.examples.index.local_ids.tolist()


@pytest.mark.parametrize("count", [1, 2, 63, 64, 65, 4097])
def test_shuffling_is_a_permutation_that_can_be_read_in_pieces(count):
    whole = permutation_slice(0, count, count, 7)
    assert sorted(whole) == list(range(count))
    assert permutation_slice(count // 2, count, count, 7).tolist() == whole[count // 2 :].tolist()


def test_shuffling_puts_anything_anywhere():
    firsts = np.array([permutation_slice(0, 2, 5, key) for key in range(20_000)])
    counts = np.unique(firsts, axis=0, return_counts=True)[1]
    assert len(counts) == 20 and np.abs(counts - 1000).max() < 130


def test_prefetch_works_ahead_and_finishes_what_it_started():
    made = []
    ahead = threading.Event()

    def make(step):
        made.append(step)
        if step == 12:
            ahead.set()
        return step

    with prefetch(make, range(10, 100)) as batches:
        assert next(batches) == 10 and ahead.wait(60)
        assert next(batches) == 11
    assert made == [10, 11, 12, 13]
    with pytest.raises(ZeroDivisionError), prefetch(lambda step: 1 / step, range(-2, 5)) as batches:
        list(batches)


def test_fanouts_follow_the_hops_that_layers_read():
    def fanouts(arguments, hops):
        return NeighborSampler(SamplerConfig(fanouts=arguments), Demands("", "", hops, Needs()), None).block_fanouts()

    assert fanouts(None, [1] * 5) == [15, 10, 5, 2, 2]
    assert fanouts([3, 4, 5], [1, 0, 2]) == [3, 0, 4, 5]
    with pytest.raises(DataError, match="has 3 numbers, but the model reads 2 hops"):
        fanouts([3, 3, 3], [1, 1])


def test_seeds_sorted_by_class_come_in_mixed_batches(tmp_path, ranks):
    nodes = {"id": range(2000), "feat": np.ones(2000), "label": np.arange(2000) // 500, "split": ["train"] * 2000}
    write(tmp_path / "tables", nodes=nodes, edges={"src": range(1999), "dst": range(1, 2000)})
    for batch in loaders_for(build(tmp_path, 1), ranks, "train.batch_size=200").train.epoch():
        assert 25 < np.bincount(batch.labels, minlength=4).min() <= np.bincount(batch.labels).max() < 75


def test_a_batch_of_graphs_holds_each_whole(stores, ranks):
    stored = Stored(stores("graphs"))
    seen = []
    nodes = stored.nodes()
    edges = Counter(stored.edges())
    graph_of = dict(zip(nodes["id"], nodes["graph"], strict=True))
    for batch in loaders_for(
        stores("graphs"), ranks, "task.name=graph_classification", "train.batch_size=7"
    ).train.epoch():
        (block,) = batch.blocks
        ids = np.array(nodes["id"])[batch.inputs["node"]]
        assert (
            block.is_whole and [graph_of[node] for node in ids] == batch.examples[block.segments("node").index].tolist()
        )
        batch_edges = Counter(zip(ids[block.edges.sources].tolist(), ids[block.edges.targets].tolist(), strict=True))
        assert batch_edges == {pair: count for pair, count in edges.items() if graph_of[pair[0]] in batch.examples}
        seen += batch.examples.tolist()
    splits = pa.concat_tables(stored.files("graphs"))["split:split"].to_numpy()
    assert sorted(seen) == np.flatnonzero(splits == 1).tolist()


def test_parts_go_to_hosts_that_have_them():
    everything = list(range(4))
    assert assign_parts(4, [everything, everything]) == [0, 0, 1, 1]
    assert assign_parts(4, [[1, 3], [0, 2]]) == [1, 0, 1, 0]
    assert assign_parts(4, [everything, [0, 1]]) == [1, 1, 0, 0]
    with pytest.raises(DataError, match="part-00002 is missing on every host"):
        assign_parts(4, [[0, 1], [3]])


@pytest.mark.parametrize(("role", "value"), [("edges", -5), ("edges", 10**6), ("offsets", 10**9)])
def test_numbers_out_of_range_in_a_store_are_an_error_and_not_a_crash(store, ranks, tmp_path, role, value):
    file = next(shutil.copytree(store, tmp_path / "store").glob(f"part-00001/{role}-0.*"))
    content = file.read_bytes()
    values = pa.ipc.open_file(content).get_batch(0)[0].to_numpy()
    file.write_bytes(content.replace(values.tobytes(), np.full_like(values, value).tobytes()))
    # Offsets are checked as the store is opened, where all ranks fail together.
    with pytest.raises(JobError if role == "offsets" else DataError, match="damaged"):
        loader(tmp_path / "store", ranks, "verify=false").batch(0)
