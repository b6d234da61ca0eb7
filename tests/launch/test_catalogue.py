"""The architectures for large graphs through the jobs: stored, sampled, trained, and embedded layer by layer."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from launch.inference.job import infer
from launch.models.build import build_schema
from launch.training.job import train
from partition.store.reader import Store
from sampling.distributed.ranks import JobError
from tests.architectures import each_architecture, takes_blocks
from tests.graphs import Stored, build, write
from tests.jobs import config, losses, ugnn, weights
from tests.unified.samples import sample
from unified import Graph, Model

OPERATIONS = [
    ("gcn", ["model.norm=batch", "model.jumping=concat"]),
    ("sgformer", ["model.norm=graph", "model.virtual_node=true", "model.skip=true"]),
    ("han", ["model.norm=pair", "model.scaling=standardize"]),
    ("appnp", ["model.layer.domain={name: nodes_with_memory, rows: all}", "model.layers=2", "model.skip=true"]),
]


def stored(folder, name, directed=True):
    """A sample, and a store of it in three parts."""
    torch.manual_seed(0)
    given = sample(name, 60, 240, width=5)
    labelled = {"label": torch.randint(3, (60,)).numpy(), "split": np.resize(["train", "val", "test"], 60)}
    if given.is_b is None:
        nodes = {"id": range(60), "feat": given.x.tolist(), "pos": given.pos.tolist(), **labelled}
        write(
            folder / "tables",
            nodes=nodes,
            edges={"src": given.src.numpy(), "dst": given.dst.numpy(), "feat": given.feat.tolist()},
        )
        store = build(
            folder, 3, directed=directed, reverse=directed and name != "exphormer", expander=2 * (name == "exphormer")
        )
        if name == "exphormer":
            given.expander = torch.tensor(Stored(store).relations()["expander"]).T
        return given, store
    a, b = ({"id": range(30), "feat": rows.tolist()} for rows in given.by_type(given.x).values())
    edges = {
        f"edges_{'__'.join(key)}": {"src": ends[0].numpy(), "dst": ends[1].numpy()}
        for key, ends in given.typed_edges.items()
    }
    write(folder / "tables", nodes_a=a | {key: values[:30] for key, values in labelled.items()}, nodes_b=b, **edges)
    return given, build(folder, 3, directed=True)


def assert_embeds_as_in_memory(tmp_path, ranks, given, graph, arguments):
    settings = config(
        *arguments,
        f"run={tmp_path / 'run'}",
        "model.hidden=8",
        "model.heads=2",
        "train.max_steps=3",
        "device=cpu",
    )
    train(settings, ranks)
    schema = build_schema(Store(settings.store).manifest)
    if settings.model.label_inputs:
        ntype, table = ("node", "nodes") if given.is_b is None else ("a", "nodes_a")
        schema = replace(schema, labelled_type=ntype, num_classes=3)
        nodes = pq.read_table(Path(settings.store).parent / "tables" / f"{table}.parquet").to_pydict()
        graph.known_labels = torch.tensor(np.where(np.array(nodes["split"]) == "train", nodes["label"], -1))
    model = Model(settings.model, 5, 3, schema).eval()
    model.load_state_dict(weights(tmp_path / "run"))
    expected = model.double().embed(graph, given.by_type(given.x))
    for memory in ("400kB", "6kB"):  # In the second, most nodes' edges come in several pieces.
        infer(config(f"run={tmp_path / 'run'}", "device=cpu", f"infer.memory={memory}", "overwrite=true"), ranks)
        for kind, rows in (expected if isinstance(expected, dict) else {"node": expected}).items():
            table = pq.read_table(tmp_path / "run" / "embeddings" / kind).sort_by("id")
            torch.testing.assert_close(torch.tensor(table["embedding"].to_pylist()), rows.float(), atol=1e-4, rtol=1e-4)
            assert ("prediction" in table.column_names) == (kind != "b")


@each_architecture(takes_blocks)
def test_jobs_embed_as_one_pass_in_memory_does(tmp_path, ranks, name):
    given, store = stored(tmp_path, name)
    assert_embeds_as_in_memory(tmp_path, ranks, given, given.graph(), [f"store={store}", f"model.name={name}"])


@pytest.mark.parametrize(("name", "arguments"), OPERATIONS, ids=str)
def test_jobs_with_operations_embed_as_one_pass_in_memory_does(tmp_path, ranks, name, arguments):
    given, store = stored(tmp_path, name)
    assert_embeds_as_in_memory(
        tmp_path, ranks, given, given.graph(), [f"store={store}", f"model.name={name}", *arguments]
    )


@pytest.mark.parametrize("name", ["dirgnn", "magnet", "chebnet"])
def test_an_undirected_store_is_its_own_reverse(tmp_path, ranks, name):
    given, store = stored(tmp_path, name, directed=False)
    back = given.src != given.dst
    graph = Graph.from_edges(torch.cat([given.src, given.dst[back]]), torch.cat([given.dst, given.src[back]]), 60)
    assert_embeds_as_in_memory(tmp_path, ranks, given, graph, [f"store={store}", f"model.name={name}"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gine", "needs edge features"),
        ("schnet", "needs the nodes' positions"),
        ("dirgnn", "data.reverse=true"),
        ("exphormer", "data.expander"),
    ],
)
def test_what_a_store_cannot_give_a_model_is_named(tmp_path, tables, ranks, name, message):
    store = build(tmp_path, dir=str(tables), directed=True)
    with pytest.raises(JobError, match=message):
        train(config(f"store={store}", f"run={tmp_path / 'run'}", f"model.name={name}"), ranks)


@each_architecture(lambda name: not takes_blocks(name))
def test_a_set_is_embedded_graph_by_graph(tmp_path, stores, ranks, name):
    store, run = stores("graphs-number"), tmp_path / "run"
    given = f"model.name={name} model.hidden=8 model.heads=2 task.name=graph_regression train.batch_size=7"
    settings = config(
        f"store={store}", f"run={run}", *given.split(), "train.max_steps=2", "train.lr=1e-4", "device=cpu"
    )
    train(settings, ranks)
    infer(settings, ranks)
    nodes, edges = (
        pq.read_table(store.parent / "tables" / f"{table}.parquet").to_pydict() for table in ("nodes", "edges")
    )
    graph = Graph.from_edges(
        torch.tensor(edges["src"] + edges["dst"]),
        torch.tensor(edges["dst"] + edges["src"]),
        len(nodes["id"]),
        feat=torch.tensor(edges["feat"] * 2),
        pos=torch.tensor(nodes["pos"]),
        batch=torch.tensor(nodes["graph_id"]),
    )
    model = Model(settings.model.model_copy(update={"pooling": "sum"}), 3, 1, graph.schema).eval()
    model.load_state_dict(weights(run))
    found = pq.read_table(run / "embeddings" / "graph").sort_by("id")["embedding"].to_pylist()
    torch.testing.assert_close(
        torch.tensor(found), model.embed(graph, torch.tensor(nodes["feat"])), atol=1e-4, rtol=1e-4
    )
    assert pq.read_table(run / "embeddings" / "node").num_rows == len(nodes["id"])


@each_architecture(takes_blocks)
def test_bfloat16_is_close_to_float32(tmp_path, ranks, name):
    given = f"store={stored(tmp_path, name)[1]} model.name={name} model.hidden=8 model.heads=2 model.dropout=0"
    for precision in ("float32", "bfloat16"):
        own = [f"train.precision={precision}", f"run={tmp_path / precision}", "train.max_steps=2", "train.lr=1e-3"]
        train(config(*given.split(), *own, "device=cpu"), ranks)
    assert losses(tmp_path / "bfloat16") == pytest.approx(losses(tmp_path / "float32"), rel=0.05)
    assert losses(tmp_path / "bfloat16") != losses(tmp_path / "float32")


PLUGIN = """
import unified

@unified.filling("message", "times")
class Times(unified.Message):
    def __init__(self, shape, *, factor: float = 1.0):
        super().__init__(shape, tied=True)
        self.width, self.factor = shape.state, factor

    def transform(self, h, link):
        return self.factor * h[:, None]
"""


def test_a_users_filling_is_named_in_yaml(tmp_path, store, ranks):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "c.yaml").write_text("plugins: [mine]\nmodel: {name: gin, layer: {message: {name: times, factor: 2}}}")
    basics, env = (
        [f"store={store}", "train.max_steps=3", "device=cpu", "model.dropout=0"],
        {"PYTHONPATH": str(tmp_path)},
    )
    ugnn("train", f"config={tmp_path / 'c.yaml'}", f"run={tmp_path / 'own'}", *basics, **env)
    assert json.loads(ugnn("infer", f"run={tmp_path / 'own'}", "format=json", **env).stdout)["nodes"] == 1500
    train(
        config(
            *basics, f"run={tmp_path / 'same'}", "model.name=gin", "model.layer.propagation={name: adjacency, share: 2}"
        ),
        ranks,
    )
    assert losses(tmp_path / "own") == pytest.approx(losses(tmp_path / "same"), abs=1e-5)


@pytest.mark.exhaustive
def test_generated_layers_for_large_graphs_train_on_samples_and_embed_exactly(tmp_path, ranks):
    given, store = stored(tmp_path, "gcn")
    arguments = f"store={store}", "model.hidden=8", "model.heads=2", "designs.sample=20"
    count, _, _, *layers = ugnn("designs", *arguments).stdout.splitlines()
    assert count.startswith("count") and len(layers) == 20
    graph = given.graph()
    graph.relations["node", "rev_edge", "node"] = graph.edges.transposed  # The channels `relations` read it too.
    for index, layer in enumerate(layers):
        settings = [f"store={store}", f"model.layer={layer}", "sampler.name=neighbor", "train.batch_size=8"]
        assert_embeds_as_in_memory(tmp_path / str(index), ranks, given, graph, settings)
