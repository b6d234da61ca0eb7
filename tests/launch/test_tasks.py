"""Losses and metrics against scikit-learn and torch, computed from the tables and from what `infer` writes."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression

from launch.inference.job import infer
from launch.training.job import train
from sampling.distributed.ranks import JobError
from tests.graphs import build, write
from tests.jobs import config, losses, metrics, weights


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def fit(run, ranks):
    def fit(store, arguments=""):
        basics = f"store={store} run={run} device=cpu model.hidden=16 model.dropout=0 train.epochs=5"
        settings = config(*basics.split(), *arguments.split())
        train(settings, ranks)
        infer(settings, ranks)

    return fit


def joined(store, run, table="nodes", folder="node"):
    """The columns of a table and of the output, in the table's order."""
    given = pq.read_table(store.parent / "tables" / f"{table}.parquet").to_pydict()
    found = pq.read_table(run / "embeddings" / folder).to_pydict()
    place = {node: i for i, node in enumerate(found["id"])}
    order = [place[node] for node in given["id" if "id" in given else "graph_id"]]
    return given | {name: [values[i] for i in order] for name, values in found.items()}


def logits(run, rows):
    found = weights(run)
    return torch.tensor(rows["embedding"]) @ found["readout.weight"].T + found["readout.bias"]


def head(run):
    return {k[5:]: v for k, v in safetensors.torch.load_file(run / "best.safetensors").items() if k.startswith("head/")}


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_f1_of_classes(stores, fit, run, average):
    fit(stores("plain"), f"task.metric={average}_f1")
    rows = joined(stores("plain"), run)
    truth, predicted = (np.array(rows[name])[np.array(rows["split"]) == "test"] for name in ("label", "prediction"))
    assert metrics(run)["test"][f"{average}_f1"] == pytest.approx(sk.f1_score(truth, predicted, average=average))


@pytest.mark.parametrize("metric", ["micro_f1", "macro_f1", "roc_auc", "average_precision"])
def test_sets_of_classes_with_unknown_flags(stores, fit, run, metric):
    fit(stores("plain-multi"), f"task.metric={metric} train.epochs=30")
    rows = joined(stores("plain-multi"), run)
    scale, bias = head(run).get("objective.calibration.scale", 1), head(run).get("objective.calibration.bias", 0)
    calibrated = logits(run, rows) * scale + bias
    assert rows["prediction"] == [np.flatnonzero(row > 0).tolist() for row in calibrated.numpy()]
    truth, scores = (np.array(v)[np.array(rows["split"]) == "test"] for v in (rows["label"], calibrated.tolist()))
    known = ~np.isnan(truth)
    columns = [(truth[known[:, c], c], scores[known[:, c], c]) for c in range(3)]
    expected = {
        "micro_f1": sk.f1_score(truth[known], scores[known] > 0),
        "macro_f1": np.mean([sk.f1_score(flags, own > 0) for flags, own in columns]),
        "roc_auc": np.mean([sk.roc_auc_score(*column) for column in columns]),
        "average_precision": np.mean([sk.average_precision_score(*column) for column in columns]),
    }
    found = metrics(run)["test"]
    assert found[metric] == pytest.approx(expected[metric]) and found[metric] > 0.8
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(truth[known], scores[known] > 0))
    assert found["loss"] == pytest.approx(sk.log_loss(truth[known], 1 / (1 + np.exp(-scores[known]))), abs=1e-5)


@pytest.mark.parametrize(("store", "table", "task"), [("plain", "nodes", "node"), ("graphs", "graphs", "graph")])
def test_regression_is_in_the_users_units(stores, fit, run, store, table, task):
    fit(store := stores(f"{store}-number"), f"task.name={task}_regression train.epochs=100")
    rows = joined(store, run, table, task)
    truth, predicted = (np.array(rows[name])[np.array(rows["split"]) == "test"] for name in ("label", "prediction"))
    expected = {"rmse": sk.root_mean_squared_error(truth, predicted), "mae": sk.mean_absolute_error(truth, predicted)}
    assert {name: metrics(run)["test"][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert expected["rmse"] < 0.7 * truth.std()


def test_a_graphs_baseline_is_least_squares_on_its_summed_features(stores, fit, run):
    fit(store := stores("graphs-number"), "task.name=graph_regression train.epochs=1")
    nodes, rows = (
        pq.read_table(store.parent / "tables" / "nodes.parquet").to_pydict(),
        joined(store, run, "graphs", "graph"),
    )
    sums = np.stack([np.bincount(nodes["graph_id"], column) for column in [None, *np.transpose(nodes["feat"])]], 1)
    training = np.array(rows["split"]) == "train"
    line = LinearRegression().fit(sums[training], np.array(rows["label"])[training])
    assert head(run)["baseline.coefficients"][0].tolist() == pytest.approx(line.coef_, abs=1e-5)
    assert head(run)["objective.mean"].item() == pytest.approx(line.intercept_, abs=1e-5)


def test_whole_numbers_can_be_regressed(tmp_path, fit, run):
    stars = np.arange(200) % 5 * 10
    write(
        tmp_path / "tables",
        nodes={"id": range(200), "feat": stars / 40, "label": stars},
        edges={"src": [0], "dst": [5]},
    )
    fit(store := build(tmp_path), "task.name=node_regression train.epochs=100")
    assert joined(store, run)["prediction"][10:] == pytest.approx(stars[10:], abs=3)


@pytest.mark.parametrize("given", ["=balanced", ".0=5 task.class_weights.2=0.5"])
def test_class_weights_are_torchs(stores, fit, run, given):
    fit(stores("plain"), f"sampler.name=full train.lr=0 task.class_weights{given}")
    rows = joined(stores("plain"), run)
    training = np.array(rows["split"]) == "train"
    labels = torch.tensor(rows["label"])[training]
    shares = torch.tensor([5, 1, 0.5]) if given != "=balanced" else len(labels) / 3 / labels.bincount()
    assert losses(run)[0] == pytest.approx(
        torch.nn.functional.cross_entropy(logits(run, rows)[training], labels, shares).item()
    )


def test_graph_classes_are_predicted_under_the_graphs_ids(stores, fit, run):
    fit(stores("graphs"), "task.name=graph_classification train.epochs=60 model.layer.propagation=identity")
    rows = joined(stores("graphs"), run, "graphs", "graph")
    right = np.equal(rows["label"], rows["prediction"])[np.array(rows["split"]) == "test"]
    assert metrics(run)["test"]["accuracy"] == pytest.approx(right.mean()) and right.mean() > 0.75


def edge_tables(folder, **columns):
    rng = np.random.default_rng(0)
    src, dst = np.unique(np.sort(rng.integers(60, size=(2, 500)), 0), axis=1)
    src, dst, x = src[src != dst], dst[src != dst], rng.normal(size=(60, 4))
    edges = {"src": src, "dst": dst, "split": rng.choice(["train", "val", "test"], len(src), p=[0.7, 0.1, 0.2])}
    edges |= {name: make(x, src, dst) for name, make in columns.items()}
    write(folder / "tables", nodes={"id": range(60), "feat": x.tolist()}, edges=edges)
    return edges


@pytest.mark.parametrize("directed", [False, True])
def test_an_edge_is_one_example_whichever_way_it_is_stored(tmp_path, fit, run, directed):
    edges = edge_tables(tmp_path, label=lambda x, src, dst: x[src, 0] * x[dst, 0])
    fit(store := build(tmp_path, 3, directed=directed), "task.decoder=distmult train.epochs=150 train.patience=null")
    h, found, test = torch.tensor(joined(store, run)["embedding"]), head(run), edges["split"] == "test"
    predicted = (h[edges["src"]] * h[edges["dst"]]) @ found["decoder.vectors"][0, 0]
    predicted = predicted * found["objective.deviation"] + found["objective.mean"]
    assert found["objective.mean"].item() == pytest.approx(edges["label"][edges["split"] == "train"].mean())
    expected = sk.mean_absolute_error(edges["label"][test], predicted[test])
    assert metrics(run)["test"]["mae"] == pytest.approx(expected, abs=1e-4) and expected < 0.3


@pytest.mark.parametrize(("decoder", "directed"), [("dot", False), ("distmult", True)])
def test_ranks_are_filtered_and_come_from_the_training_edges_alone(tmp_path, fit, run, ranks, decoder, directed):
    edges = edge_tables(tmp_path)
    given = f"task.name=link_prediction task.decoder={decoder} task.metric=hits@20 model.name=gcn"
    fit(store := build(tmp_path, 3, directed=directed), given)
    h = np.array(joined(store, run)["embedding"])
    scores, known = h * head(run).get("decoder.vectors", torch.ones(1)).numpy().ravel() @ h.T, np.eye(60, dtype=bool)
    known[edges["src"], edges["dst"]] = True
    known |= known.T * (not directed)
    found = []
    for u, v in zip(*(edges[end][edges["split"] == "test"] for end in ("src", "dst")), strict=True):
        found += [
            1 + (scores[u][~known[u]] > scores[u, v]).sum(),
            1 + (scores[:, v][~known[:, v]] > scores[u, v]).sum(),
        ]
    expected = {
        "mrr": np.mean(1 / np.array(found)),
        **{f"hits@{k}": np.mean(np.array(found) <= k) for k in (1, 10, 20)},
    }
    assert {name: metrics(run)["test"][name] for name in expected} == pytest.approx(expected)

    training = {name: values[edges["split"] == "train"] for name, values in edges.items()}
    write(tmp_path / "only" / "tables", nodes=pq.read_table(tmp_path / "tables" / "nodes.parquet"), edges=training)
    infer(config(f"run={run}", f"store={build(tmp_path / 'only', directed=directed)}", "overwrite=true"), ranks)
    np.testing.assert_allclose(joined(store, run)["embedding"], h, atol=1e-5)
    infer(config(f"run={run}", "infer.held_out=true", "overwrite=true"), ranks)
    assert np.abs(joined(store, run)["embedding"] - h).max() > 0.01


@pytest.mark.parametrize("decoder", ["dot", "distmult", "rotation", "mlp"])
def test_constant_scores_against_99_negatives_rank_in_the_middle(tmp_path, fit, run, decoder):
    src = np.arange(0, 100, 2)
    edges = {"src": src, "dst": src + 1, "split": np.resize(["train", "test"], 50)}
    write(tmp_path / "tables", nodes={"id": range(101), "feat": [[0.3, 0.7]] * 101}, edges=edges)
    fit(build(tmp_path), f"task.name=link_prediction task.decoder={decoder} model.layer.propagation=identity")
    found = metrics(run)["test"]
    assert (found["mrr"], found["hits@10"], found["roc_auc"]) == pytest.approx((1 / 50.5, 0, 0.5))


@pytest.mark.parametrize("sampler", ["neighbor", "full"])
def test_the_links_of_a_random_graph_cannot_be_predicted(tmp_path, fit, run, sampler):
    src, dst = np.random.default_rng(0).integers(500, size=(2, 2500))
    write(tmp_path / "tables", edges={"src": np.r_[src, dst], "dst": np.r_[dst, src]})
    fit(
        build(tmp_path, directed=True),
        f"task.name=link_prediction model.name=gcn sampler.name={sampler} train.epochs=15",
    )
    assert metrics(run)["test"]["roc_auc"] < 0.57


@pytest.mark.parametrize("more", ["", "task.decoder=mlp", "task.negatives=in_batch task.metric=roc_auc"])
def test_an_edge_table_and_nothing_else_trains_link_prediction(stores, fit, run, more):
    fit(stores("bare"), f"task.name=link_prediction train.epochs=20 {more}")
    assert metrics(run)["test"]["roc_auc"] > 0.8


def test_a_type_with_a_single_node_trains_under_batch_norm(tmp_path, fit, run):
    x = np.random.default_rng(0).normal(size=80)
    nodes = {"nodes_a": {"id": range(80), "feat": x, "label": x > 0}, "nodes_hub": {"id": [0], "feat": [1.0]}}
    write(tmp_path / "tables", **nodes, edges_a__in__hub={"src": range(80), "dst": [0] * 80})
    fit(build(tmp_path), "model.name=hetero_sage model.norm=batch train.epochs=60")
    assert metrics(run)["test"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("store", "arguments", "message"),
    [
        ("plain", "model.name=cin sampler.name=neighbor", "cin works on whole small graphs; use sampler.name=full"),
        ("plain", "model.name=egat sampler.name=neighbor", "egat passes edge states .*; use sampler.name=full"),
        ("plain", "model.name=egat sampler.fanouts=[3,3]", "takes whole graphs, but sampler.fanouts is set; leave"),
        ("graphs", "model.name=gps sampler.name=labor", "gps works on whole small graphs; use sampler.name=graphs"),
        ("graphs", "task.name=graph_classification sampler.name=saint", "use sampler.name=graphs"),
        ("plain", "sampler.name=graphs", "not a set of graphs; use sampler.name=neighbor"),
        ("typed", "model.name=rgcn sampler.name=cluster", "one node type; use sampler.name=neighbor"),
        ("plain", "model.name=appnp sampler.name=precomputed", "no encoder.*use sampler.name=cluster"),
        ("plain", "model.name=sgc sampler.name=precomputed task.name=link_prediction", "use sampler.name=neighbor"),
        ("timed", "sampler.name=cluster", "use sampler.name=neighbor"),
        ("timed", "model.name=sgformer", "later ones too; set sampler.temporal=false"),
        ("typed", "model.name=rgcn sampler.temporal=true", "needs nodes or edges with a `time`"),
        ("typed", "model.name=rgcn sampler.weighted=true", "needs a `weight` column"),
        ("typed", "model.name=rgcn sampler.relation_fanouts.byus=[1,1]", "'byus', but the store's relations are"),
        ("typed", "model.name=rgcn task.name=link_prediction task.relations=rev_buys", "which the store added"),
        ("typed", "model.name=rgcn task.name=edge_classification", "the edges have no labels"),
        ("bare", "task.name=node_classification", "the nodes have no labels"),
        ("plain", "task.name=graph_regression", "needs a set of graphs"),
        ("plain-number", "task.name=node_classification", "not classes"),
        ("plain", "task.metric=rmse", "has accuracy, macro_f1"),
        ("bare", "task.symmetric=edge", "is for task.decoder=rotation"),
        ("bare", "task.decoder=rotation model.hidden=7", "turns pairs of columns"),
        ("typed", "task.name=link_prediction task.decoder=rotation task.symmetric=buys", "within one type"),
        ("typed", "task.name=link_prediction task.loop_negatives=true", "within one node type"),
        ("plain", "task.negatives=degree", "does not apply to node_classification"),
        ("plain", "task.class_weights.7=2", "the classes are 0, 1, 2"),
        ("plain", "model.pooling=sum", "does not suit node_classification"),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(stores, fit, run, store, arguments, message):
    with pytest.raises(JobError, match=message):
        fit(stores(store), arguments)
    assert not run.exists()
