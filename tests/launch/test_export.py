"""`ugnn export`: its files, in onnxruntime, against what `ugnn infer` writes."""

import json
import re
import shutil
from functools import cache

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.special import expit, softmax

from launch.api import Job
from launch.errors import ConfigError
from launch.export import translations
from tests import jobs
from tests.architectures import NAMES, takes_blocks
from tests.graphs import Stored, build, write
from unified import ZOO
from unified.slots.propagation.fixed import Mean

SMALL = "model.hidden=8 model.heads=2 train.max_steps=3 train.validation=sampled"
REFUSED = {"h2gcn": "ring", "sage_lstm": "lstm"}
"""The entries of the sweep that cannot be exported, each with the propagation that is the cause."""
MISSES = ("interaction_network", "leconv", "wln")
"""Their plain sums over a hub give outputs of 500 to 2,000, where one step of float32 is about 1e-4."""
KERNELIZED = [name for name in ZOO if ZOO[name].family == "transformer" and "kernelized" in repr(ZOO[name])]


def write_awkward_graph(folder, nodes=120, edges=700):
    """It has a hub, loops, repeated edges, isolated nodes, weights, and features that need scaling."""
    rng = np.random.default_rng(nodes)
    src, dst = rng.integers(nodes - 5, size=(2, edges))
    dst[:60], dst[60:70] = 0, src[60:70]
    src[70:80], dst[70:80] = src[80:90], dst[80:90]
    x = rng.normal(size=(nodes, 5))
    write(
        folder / "tables",
        nodes={
            "id": [f"n{i}" for i in range(nodes)],
            "feat": (x * [1, 1, 300, 1, 1] + [0, 0, 1000, 0, 0]).tolist(),
            "label": np.array(["cat", "dog", "emu"])[x[:, :3].argmax(1)],
            "split": rng.choice(["train", "val", "test"], nodes),
        },
        edges={
            "src": [f"n{i}" for i in src],
            "dst": [f"n{i}" for i in dst],
            "weight": rng.uniform(0.5, 2, edges),
            "feat": (50 * rng.normal(size=(edges, 2))).tolist(),
        },
    )


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """That graph's store, built with these keys of `data`."""

    @cache
    def awkward(**data):
        folder = tmp_path_factory.mktemp("awkward")
        write_awkward_graph(folder)
        return build(folder, 2, **data)

    return awkward


@pytest.fixture
def job(ranks):
    return lambda run, *arguments: Job(f"run={run}", "device=cpu", *arguments, ranks=ranks)


class File:
    """An exported model, and its inputs for a whole store with the edges shuffled."""

    def __init__(self, path, store):
        self.session = onnxruntime.InferenceSession(path)
        self.metadata = {k: json.loads(v) for k, v in self.session.get_modelmeta().custom_metadata_map.items()}
        self.stored = stored = Stored(store)
        self.ids = {ntype: stored.nodes(ntype)["id"] for ntype in stored.types}
        self.positions = {ntype: {id: row for row, id in enumerate(ids)} for ntype, ids in self.ids.items()}
        self.feed = {given.name: self._read(given.name) for given in self.session.get_inputs()}

    def _read(self, name):
        role, _, suffix = name.partition("__")
        dtype = self.metadata["inputs"][name]["dtype"].replace("string", "object")
        if role.startswith("edge_"):
            return self._read_edges(role, suffix).astype(dtype)
        if role == "graph_attr":
            return np.array(self.stored.files("graphs")[0]["feat"][:1].to_pylist(), dtype)
        nodes = self.stored.nodes(suffix or None)
        if role == "known_labels":
            return np.where(np.array(nodes["split:split"]) == 1, nodes["label"], -1)
        return np.array(nodes[{"x": "feat"}.get(role, role)], dtype)

    def _read_edges(self, role, suffix):
        relations = self.stored.manifest["relations"]
        names = [("", r["name"], f"{r['src_type']}__{r['name']}__{r['dst_type']}") for r in relations]
        number = next(number for number, own in enumerate(names) if suffix in own)
        relation = relations[number]
        columns = [column for column in ("weight", "feat") if column in relation["columns"]]
        rows = self.stored.edges(*columns, relation=number)
        rows = [rows[row] for row in np.random.default_rng(0).permutation(len(rows))]
        if role == "edge_index":
            return self.locate(relation["src_type"], relation["dst_type"], rows)
        return np.array([row[2 + columns.index({"edge_weight": "weight", "edge_attr": "feat"}[role])] for row in rows])

    def locate(self, src_type, dst_type, pairs):
        return np.array([[self.positions[src_type][pair[0]], self.positions[dst_type][pair[1]]] for pair in pairs]).T

    def run(self, **more):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, self.feed | more), strict=True))

    def inferred(self, output, column, ntype="node"):
        """A column of what `ugnn infer` wrote, in the order of the inputs."""
        table = pq.read_table(output / ntype)
        by_id = dict(zip(table["id"].to_pylist(), table[column].to_pylist(), strict=True))
        return np.array([by_id[id] for id in self.ids[ntype]])


def export_and_infer(job, run, store, *arguments):
    result = job(run).export()
    return File(result["out"], store), run / job(run, *arguments).infer()["output"]


def assert_close(found, wanted):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0)


def list_swept():
    local = [name for name in NAMES if ZOO[name].family in ("spatial", "attention", "spectral")]
    return [*local, *(name for name in NAMES if name in (*KERNELIZED, "rgcn"))]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", list_swept())
def test_an_architecture_gives_what_infer_does(name, awkward, stores, fit, job, record_property):
    if not takes_blocks(name):
        pytest.skip("it takes only whole small graphs")
    store = stores("typed") if name == "rgcn" else awkward(directed=True, reverse=True)
    run = fit(store, f"{SMALL} model.name={name} model.layers=2")
    if name in REFUSED:
        with pytest.raises(ConfigError, match=f"{name} cannot be exported: its propagation `{REFUSED[name]}`"):
            job(run).export()
        assert not (run / "model.onnx").exists()
        return
    file, output = export_and_infer(job, run, store)
    results = file.run()
    ntype = "user" if name == "rgcn" else "node"
    embedding = results["embedding__user" if name == "rgcn" else "embedding"]
    wanted = file.inferred(output, "embedding", ntype)
    difference = float(np.abs(embedding - wanted).max())
    record_property("difference", difference)
    if name in MISSES and 1e-4 < difference < 32 * np.spacing(np.float32(np.abs(wanted).max())):
        pytest.xfail(f"it differs by {difference:.1e}, which is float32's rounding of outputs as large as these")
    assert_close(embedding, wanted)
    assert_close(softmax(results["logits"], 1), file.inferred(output, "probabilities", ntype))


@pytest.fixture(scope="module")
def attention(store, tmp_path_factory, ranks):
    """A GAT with class weights on the generated graph, and its file."""
    run = tmp_path_factory.mktemp("attention")
    keys = f"store={store} run={run} device=cpu model.name=gat {SMALL}"
    job = Job(*keys.split(), task={"class_weights": {"0": 9}}, ranks=ranks)
    job.train()
    job.infer()
    return run, job.export()["out"]


def test_a_plain_graph_has_the_names_of_the_manual_and_the_numbers_of_infer(attention, store, capfd):
    run, path = attention
    file = File(path, store)
    assert not capfd.readouterr().err
    assert [(given.name, given.shape) for given in file.session.get_inputs()] == [
        ("x", ["nodes", 12]),
        ("edge_index", [2, "edges"]),
    ]
    results = file.run()
    assert list(results) == ["embedding", "logits"]
    assert_close(results["embedding"], file.inferred(run / "embeddings", "embedding"))
    assert_close(softmax(results["logits"], 1), file.inferred(run / "embeddings", "probabilities"))
    chosen = (results["logits"] - file.metadata["thresholds"]).argmax(1)
    assert (np.array(file.metadata["classes"])[chosen] == file.inferred(run / "embeddings", "prediction")).all()
    assert (chosen != results["logits"].argmax(1)).any()
    assert "both ways" in file.metadata["inputs"]["edge_index"]["meaning"]
    assert file.metadata["inputs"]["x"]["features"]["encodings"][0]["column"] == "feat"
    assert str(jobs.ROOT).encode() not in (run / "model.onnx").read_bytes()


@pytest.mark.parametrize("edge", [(0, 3), (3, 0), (-1, 0), (0, -3)])
def test_an_edge_outside_the_nodes_is_an_error(attention, edge):
    session = onnxruntime.InferenceSession(attention[1])
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"x": np.ones((3, 12), np.float32), "edge_index": np.array(edge)[:, None]})


def test_many_threads_lose_no_term_where_destinations_repeat(attention):
    """The same edges many times over leave a softmax as it is, and are enough for onnxruntime to use its threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 8
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(attention[1], options)
    x = np.random.default_rng(0).normal(size=(20, 12)).astype(np.float32)
    all_pairs = np.indices((20, 20)).reshape(2, -1)
    wanted = session.run(None, {"x": x, "edge_index": all_pairs})[0]
    results = [session.run(None, {"x": x, "edge_index": np.tile(all_pairs, 250)})[0] for _ in range(3)]
    assert all((result == results[0]).all() for result in results)
    assert_close(results[0], wanted)


def test_a_file_is_replaced_only_on_request(attention, job):
    run, _ = attention
    with pytest.raises(ConfigError, match="exists; overwrite=true"):
        job(run).export()
    with pytest.raises(ConfigError, match="is a folder"):
        job(run, f"out={run}", "overwrite=true").export()


def test_another_store_is_refused(attention, stores, job, tmp_path):
    with pytest.raises(ConfigError, match="not the one that this run was trained on"):
        job(attention[0], f"store={stores('plain')}", f"out={tmp_path / 'm.onnx'}").export()


def test_a_file_with_other_numbers_is_never_written(awkward, fit, job, monkeypatch):
    run = fit(awkward(), f"{SMALL} model.name=gin model.layers=1")
    (run / "model.onnx").write_bytes(b"earlier")

    def add_too_much(self, dim, index, source):
        return translations.index_add(self, dim, index, source, 1.01)

    monkeypatch.setitem(translations.TRANSLATIONS, torch.ops.aten.index_add.default, add_too_much)
    with pytest.raises(ConfigError, match=r"gin cannot be exported: on a graph with a hub.* differs from the model's"):
        job(run, "overwrite=true").export()
    assert (run / "model.onnx").read_bytes() == b"earlier"


@pytest.mark.parametrize(
    "branch, message",
    [
        (lambda values: values.shape[0] > 10**6, "once a number of nodes or edges passes 1000000"),
        (lambda values: values.sum() > 0, "its propagation `mean` chooses its steps by the graph's content"),
    ],
)
def test_a_branch_is_refused_even_where_no_trial_takes_it(branch, message, awkward, fit, job, monkeypatch):
    run = fit(awkward(), f"{SMALL} model.name=sage model.layers=1")
    weigh = Mean.weigh
    monkeypatch.setattr(Mean, "weigh", lambda self, at, values: weigh(self, at, -values if branch(values) else values))
    with pytest.raises(ConfigError, match=re.escape(message)):
        job(run).export()


@pytest.mark.parametrize(
    "store_name, arguments, message",
    [
        ("timed", "sampler.time_inputs=true", "reads ages, earlier labels or the most recent edges"),
        ("timed", "sampler.time_inputs=false sampler.recent=false", "sampler.temporal=false if you will give it no"),
        ("plain", "sampler.fanouts=[5,0]", "a fanout of 0"),
    ],
)
def test_a_run_that_no_file_can_stand_for_is_refused(store_name, arguments, message, stores, fit, job):
    run = fit(stores(store_name), f"{SMALL} {arguments}")
    with pytest.raises(ConfigError, match=message):
        job(run).export()


def test_links_on_a_typed_graph_take_the_users_ids(stores, fit, job, tmp_path):
    store = stores("typed")
    run = fit(store, f"{SMALL} model.name=rgcn model.layers=1 task.name=link_prediction task.relations=buys")
    file, output = export_and_infer(job, run, store, "infer.held_out=true")
    results = file.run()
    for ntype in ("user", "item"):
        assert_close(results[f"embedding__{ntype}"], file.inferred(output, "embedding", ntype))
    assert results["logits"].shape == (0, 1)

    pairs = [(3, 7), (200, 1), (3, 100)]
    pq.write_table(pa.table(list(zip(*pairs, strict=True)), names=["src", "dst"]), tmp_path / "pairs.parquet")
    scored = job(run, f"infer.pairs={tmp_path / 'pairs.parquet'}", "infer.held_out=true").infer()["output"]
    scores = file.run(pairs=file.locate("user", "item", pairs))["logits"][:, 0]
    assert_close(scores, pq.read_table(f"{scored}/pairs")["score"].to_numpy())

    no_edges = {name: values[:, :0] for name, values in file.feed.items() if name.startswith("edge_index")}
    items = file.run(**no_edges, id__item=np.array([7, 10**12, -5]))["embedding__item"]
    assert (items[1] == items[2]).all() and (items[0] != items[1]).any()


@pytest.mark.slow
def test_regression_is_in_the_users_units_and_needs_only_the_manifest(stores, fit, job, s3, tmp_path):
    store = stores("plain-number")
    run = fit(store, f"{SMALL} model.name=chebnet task.name=node_regression learnable.with_features=true")
    (tmp_path / "bare").mkdir()
    shutil.copy(store / "_manifest.json", tmp_path / "bare")
    job(run, f"store={tmp_path / 'bare'}", "out=s3://graphs/models/m.onnx").export()
    assert [entry["Key"] for entry in s3.list_objects_v2(Bucket="graphs")["Contents"]] == ["models/m.onnx"]
    file = File(s3.get_object(Bucket="graphs", Key="models/m.onnx")["Body"].read(), store)
    wanted = file.inferred(run / job(run).infer()["output"], "prediction")
    assert 50 < wanted.mean() < 150
    assert_close(file.run()["logits"][:, 0], wanted)


@pytest.mark.slow
def test_categories_and_missing_values_are_inside(fit, job, tmp_path):
    rng = np.random.default_rng(0)
    nodes = {
        "id": range(900),
        "town": [f"t{town}" for town in rng.integers(300, size=900)],
        "income": np.where(rng.random(900) < 0.2, np.nan, rng.lognormal(8, 3, 900)),
        "label": (rng.random((900, 3)) < 0.4).astype(int).tolist(),
    }
    src, dst = rng.integers(900, size=(2, 2000))
    write(tmp_path / "tables", nodes=nodes, edges={"src": src, "dst": dst})
    store = build(tmp_path, nodes={"node": {"features": ["town", "income"]}})
    run = fit(store, f"{SMALL} model.name=sage model.layers=1 task.calibrate=true")
    weights = jobs.weights(run)
    assert "categories.0.tables.0" in weights and weights["scalers.0.knee"].any()
    file, output = export_and_infer(job, run, store)
    assert_close(expit(file.run()["logits"]), file.inferred(output, "probabilities"))


@pytest.mark.slow
def test_the_labels_of_edges_take_the_pairs_features(stores, fit, job, tmp_path):
    store = stores("plain")
    run = fit(store, f"{SMALL} model.name=gcn model.layers=1 task.name=edge_classification")
    pairs = {"src": ["n1", "n5"], "dst": ["n2", "n5"], "feat": [[0.5], [-2.0]]}
    pq.write_table(pa.table(pairs), tmp_path / "pairs.parquet")
    file, output = export_and_infer(job, run, store, f"infer.pairs={tmp_path / 'pairs.parquet'}")
    ends = file.locate("node", "node", zip(pairs["src"], pairs["dst"], strict=True))
    logits = file.run(pairs=ends, pair_attr=np.float32(pairs["feat"]))["logits"]
    assert_close(softmax(logits, 1), pq.read_table(output / "pairs")["probabilities"].to_pylist())


@pytest.mark.slow
def test_a_graph_task_takes_one_graph_at_a_time(stores, fit, job):
    store = stores("graphs-number")
    run = fit(store, "model.hidden=8 model.layers=1 train.max_steps=3 model.name=gine task.name=graph_regression")
    file, output = export_and_infer(job, run, store)
    graphs = pa.concat_tables(file.stored.files("graphs")).to_pydict()
    wanted = pq.read_table(output / "graph").to_pydict()
    for number in (0, 41):
        is_inside = np.array(file.stored.nodes()["graph"]) == number
        has_edge = is_inside[file.feed["edge_index"][0]]
        result = file.run(
            x=file.feed["x"][is_inside],
            edge_index=file.feed["edge_index"][:, has_edge] - is_inside.argmax(),
            edge_attr=file.feed["edge_attr"][has_edge],
            graph_attr=np.float32([graphs["feat"][number]]),
        )
        row = wanted["id"].index(graphs["id"][number])
        assert_close(result["embedding"][0], wanted["embedding"][row])
        assert_close(result["logits"][0, 0], wanted["prediction"][row])
