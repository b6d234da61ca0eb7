"""Links of many relations between many node types, which are planned and ranked together, against plain loops."""

import cProfile
import pstats

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from benchmarks.planted import PlantedGraph
from launch.api import Job
from sampling.data.column import TransformedColumn
from sampling.data.shards import ShardedGraph
from sampling.examples.split_index import JoinedColumn
from sampling.neighbors.filters import Subgraph
from tests import jobs
from tests.graphs import Stored, build, write
from tests.launch.test_ranks import assert_same_run, many, on_one_rank
from tests.sampling.sampled import trainer_for

SIZES = {"a": 12, "b": 30, "c": 21, "d": 5}
KEYS = "model.hidden=4 model.layers=1 train.max_steps=2 train.batch_size=60 task.negative_count=6 device=cpu"


def write_graph(folder, num_relations, num_edges=45):
    """Returns each relation's rows. `twin` reverses `r0` with a split of its own, and so is hidden along with it."""
    rng = np.random.default_rng(0)
    edges = {}
    for number in range(num_relations):
        src_type, dst_type = "abcdabcaab"[number % 10], "bcdaabcccd"[number % 10]
        pairs = {(rng.integers(SIZES[src_type]), rng.integers(SIZES[dst_type])) for _ in range(num_edges)}
        pairs = [(int(u), int(v)) for u, v in sorted(pairs) if (src_type, u) != (dst_type, v)]
        edges[src_type, f"r{number}", dst_type] = pairs
    edges["b", "twin", "a"] = [pair[::-1] for pair in edges["a", "r0", "b"]]
    splits = ["train", "train", "val", "test"]
    rows = {key: [(*pair, str(rng.choice(splits))) for pair in pairs] for key, pairs in edges.items()}
    tables = {"edges_" + "__".join(key): zip(*each, strict=True) for key, each in rows.items()}
    tables = {name: dict(zip(("src", "dst", "split"), columns, strict=True)) for name, columns in tables.items()}
    for ntype, size in SIZES.items():
        tables[f"nodes_{ntype}"] = {"id": np.arange(size), "feat": rng.normal(size=(size, 3)).tolist()}
    write(folder / "tables", **tables)
    return rows


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    rows = write_graph(folder, 14)
    return build(folder, 3), rows


def order_targets(store):
    """The decoder's order of the relations."""
    keys = [(each["src_type"], each["name"], each["dst_type"]) for each in Stored(store).manifest["relations"]]
    return sorted((key for key in keys if not key[1].startswith("rev_")), key=lambda key: key[::2])


def rank_by_loop(rows, key, pair, end, score):
    """Returns the filtered rank of one end among all the nodes of its type. A tie counts as half."""
    known = {row[:2] for row in rows[key]}
    others = [(node, pair[1]) if end == 0 else (pair[0], node) for node in range(SIZES[key[2 * end]])]
    scores = [score(key, *other) for other in others if other not in known and (key[0], other[0]) != (key[2], other[1])]
    own = score(key, *pair)
    ties = np.isclose(scores, own, rtol=1e-6, atol=0)
    return 1 + np.sum((np.array(scores) > own) & ~ties) + ties.sum() / 2


@pytest.mark.parametrize("memory", ["4GB", "50kB"])
def test_ranks_pairs_and_the_baseline_are_those_of_a_loop(mixed, tmp_path, memory):
    store, rows = mixed
    run = tmp_path / "run"
    job = Job(f"store={store}", f"run={run}", f"infer.memory={memory}", *KEYS.split())
    metrics = job.train()
    job.infer()
    embeddings = {
        ntype: np.array(pq.read_table(run / "embeddings" / ntype).sort_by("id")["embedding"].to_pylist())
        for ntype in SIZES
    }
    vectors = safetensors.torch.load_file(run / "best.safetensors")["head/decoder.vectors"][:, 0].numpy()
    vectors = dict(zip(order_targets(store), vectors, strict=True))

    def score(key, u, v):
        return (embeddings[key[0]][u] * vectors[key] * embeddings[key[2]][v]).sum()

    by_name = {key[1]: key for key in rows}
    tested = [(key, row[:2]) for key in rows for row in rows[key] if row[2] == "test"]
    predictions = pq.read_table(run / "predictions" / "test.parquet")
    found = {(by_name[row["relation"]], (row["src"], row["dst"])): row for row in predictions.to_pylist()}
    assert len(predictions) == len(tested) and set(found) == set(tested)
    for (key, pair), row in found.items():
        assert row["prediction"] == pytest.approx(score(key, *pair), abs=1e-5)
        assert [row["src_rank"], row["dst_rank"]] == [rank_by_loop(rows, key, pair, end, score) for end in (0, 1)]

    pq.write_table(predictions.select(["src", "dst", "relation"]), tmp_path / "pairs.parquet")
    Job(f"run={run}", f"infer.pairs={tmp_path / 'pairs.parquet'}", "device=cpu").infer()
    np.testing.assert_allclose(pq.read_table(run / "scores" / "pairs")["score"], predictions["prediction"], atol=1e-5)

    counts = {(ntype, end): np.zeros(size) for ntype, size in SIZES.items() for end in (0, 1)}
    for key, u, v in list_training_edges(rows):
        counts[key[0], 0][u] += 1
        counts[key[2], 1][v] += 1

    def popularity(key, u, v):
        return np.log1p(counts[key[0], 0][u]) + np.log1p(counts[key[2], 1][v])

    ranks = [rank_by_loop(rows, key, pair, end, popularity) for key, pair in tested for end in (0, 1)]
    assert metrics["baseline"]["test"]["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)), abs=1e-6)


def list_training_edges(rows):
    """Leaves out those whose twin is held out."""
    twins = ("a", "r0", "b"), ("b", "twin", "a")
    given_away = {(key, v, u) for key, other in (twins, twins[::-1]) for u, v, split in rows[other] if split != "train"}
    return {(key, u, v) for key in rows for u, v, split in rows[key] if split == "train"} - given_away


@pytest.mark.parametrize("negatives", ["uniform", "degree"])
def test_a_step_hides_its_edges_and_has_the_loss_and_gradient_of_a_loop(mixed, ranks, negatives):
    store, rows = mixed
    trainer = trainer_for(store, ranks, *KEYS.split(), "sampler.fanouts=[-1]", f"task.negatives={negatives}")
    batch = trainer.loader.batch(0)
    ids = {ntype: np.array(Stored(store).nodes(ntype)["id"]) for ntype in SIZES}
    seeds = [(ntype, int(node)) for ntype, nodes in batch.seeds.items() for node in ids[ntype][nodes]]
    targets = order_targets(store)
    outputs = torch.randn(len(seeds), 4, dtype=torch.float64, requires_grad=True)
    head = trainer.network.head.double()

    expected = 0
    in_step = set()
    for pairs in batch.pairs:
        for position, ends in zip(pairs.relations.tolist(), pairs.ends.T.tolist(), strict=True):
            key = targets[position]
            in_step.add((key, *(seeds[row][1] for row in ends)))
            for end in (0, 1):
                others = [row for row in pairs.negatives[end][0].tolist() if row not in ends]
                assert {seeds[row][0] for row in [ends[end], *others]} == {key[2 * end]}
                logits = outputs[[ends[end], *others]] @ (outputs[ends[1 - end]] * head.decoder.vectors[position, 0])
                expected = expected - logits.log_softmax(0)[0]
    loss, weight = head.loss(outputs, batch)
    assert len(batch.pairs) > len(SIZES) and weight == 2 * len(in_step) == 120
    torch.testing.assert_close(loss, expected)
    weights = [outputs, head.decoder.vectors]
    torch.testing.assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))

    twin_of = {"r0": ("b", "twin", "a"), "twin": ("a", "r0", "b")}
    visible = list_training_edges(rows) - in_step - {(twin_of.get(key[1]), v, u) for key, u, v in in_step}
    visible |= {((key[2], f"rev_{key[1]}", key[0]), v, u) for key, u, v in visible}
    seen = set()
    for key, edges in batch.blocks[0].relations.items():
        src = ids[key[0]][batch.inputs[key[0]][edges.sources]]
        dst = ids[key[2]][batch.seeds[key[2]]].repeat(np.diff(edges.offsets))
        seen |= {(key, u, v) for u, v in zip(src.tolist(), dst.tolist(), strict=True)}
    assert seen == {(key, u, v) for key, u, v in visible if (key[2], v) in seeds}


def test_a_subgraph_has_the_training_edges_between_its_nodes(mixed, ranks):
    store, rows = mixed
    examples = trainer_for(store, ranks, *KEYS.split()).data.examples["train"]
    nodes = {ntype: np.arange(0, size, 2) for ntype, size in SIZES.items()}
    ids = {ntype: np.array(Stored(store).nodes(ntype)["id"])[nodes[ntype]] for ntype in SIZES}
    inside = pa.table(examples.identify(examples.find_inside(Subgraph(nodes)))).to_pylist()
    expected = [(key[1], u, v) for key, u, v in list_training_edges(rows) if u in ids[key[0]] and v in ids[key[2]]]
    assert expected and sorted((row["relation"], row["src"], row["dst"]) for row in inside) == sorted(expected)


@pytest.mark.parametrize("shares_transform", [True, False])
def test_a_transformed_column_is_read_across_relations(mixed, ranks, shares_transform):
    graph = ShardedGraph(str(mixed[0]), ranks)
    tables = [graph.edges(index) for index in (4, 0, 9)]
    transforms = [np.negative, np.negative if shares_transform else np.square, np.negative]
    stored = [graph.column(table, "src") for table in tables]
    view = graph.with_columns(
        {(table, "src"): TransformedColumn(*given) for table, *given in zip(tables, stored, transforms, strict=True)}
    )
    expected = np.concatenate(
        [f(each.take(np.arange(each.bounds[-1]))) for each, f in zip(stored, transforms, strict=True)]
    )
    numbers = np.random.default_rng(0).permutation(len(expected))
    assert JoinedColumn(view, tables, "src").take(numbers).tolist() == expected[numbers].tolist()


def test_ten_times_the_relations_are_planned_and_ranked_with_no_more_calls(tmp_path, ranks):
    calls = []
    for count in (10, 100):
        write_graph(tmp_path / str(count), count, 600 // count)
        trainer = trainer_for(build(tmp_path / str(count), 2), ranks, *KEYS.split(), "task.mirrors={}")
        planner = trainer.loaders.build_planner("test")
        for _ in range(2):  # The first fills what is kept.
            with cProfile.Profile() as profile, torch.no_grad():
                for loader, use in (trainer.loader, "loss"), (planner, "tally"):
                    batch = loader.plan(0)
                    getattr(trainer.network.head, use)(torch.ones(sum(map(len, batch.seeds.values())), 4), batch)
                trainer.data.examples["test"].identify(batch.examples)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 1.1 * calls[0]


def test_the_defaults_learn_many_relations_and_a_run_keeps_its_model(tmp_path):
    PlantedGraph(nodes=1000, edges=10_000, relations=100, classes=0, is_local=False).write(tmp_path / "tables")
    keys = [f"store={build(tmp_path, 1)}", "device=cpu", "train.validate_every=10"]
    metrics = Job(*keys, f"run={tmp_path / 'run'}", "train.max_steps=30").train()
    assert metrics["test"]["mrr"] > 8 * metrics["baseline"]["test"]["mrr"]
    keys += [f"run={tmp_path / 'plain'}", "model.hidden=4", "task.candidates=5"]
    Job(*keys, "model.name=rgcn", "train.max_steps=1").train()
    assert Job(*keys, "train.max_steps=2").train()["steps"] == 2


@pytest.mark.slow
def test_two_hosts_equal_one_rank(mixed, ranks, tmp_path):
    cases = {
        "sharded": "sampler.placement=sharded task.negatives=degree infer.memory=100kB",
        "copied": "sampler.placement=edges task.split_by=ids",
    }

    def list_arguments(folder):
        common = [f"store={mixed[0]}", "model.dropout=0", *KEYS.split()]
        return [[*common, f"run={folder / name}", *keys.split()] for name, keys in cases.items()]

    for arguments in list_arguments(tmp_path / "one"):
        on_one_rank(ranks, arguments)
    command = many(list_arguments(tmp_path / "three"))
    jobs.finish(*jobs.start_ranks_on_hosts((0, command), (0, command), (1, command)))
    for name in cases:
        assert_same_run(tmp_path / "three" / name, tmp_path / "one" / name)
