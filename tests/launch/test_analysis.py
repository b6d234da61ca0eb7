"""explain, profile and diagnose, on stores and runs."""

import json
from html.parser import HTMLParser

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, laplacian
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, normalized_mutual_info_score
from torch_geometric.utils import homophily

from launch import tools
from launch.analysis.designs import abbreviate_layer
from launch.analysis.edges import stream_edges
from launch.analysis.models import list_models
from launch.errors import ConfigError
from launch.training.job import train
from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError
from tests.architectures import each_architecture
from tests.graphs import Stored, build, write
from tests.jobs import config, metrics, ugnn, weights
from tests.sampling.sampled import matrix
from unified import ZOO, LayerSpec


@pytest.fixture(autouse=True)
def joined(ranks):
    """The tools join the process group that the other tests have."""


def test_explain_gives_the_slots_the_reach_and_the_differences():
    found = json.loads(ugnn("explain", "model.name=gat", "explain.against=gcn", "format=json").stdout)
    assert found["slots"]["propagation"] == "attention" and found["families"] == ["attention"]
    assert (found["hops"], found["model_hops"], found["support"], found["mixes_globally"]) == (1, 2, "local", False)
    assert list(found["differences"]) == ["channels", "propagation", "mix", "update"]
    assert found["parameters"] == (100 + 64) * 64 + 2 * 3 * 64 + 65 * 10
    assert found["step"]["edges"] == 1024 * 15 + 1024 * 16 * 10 and found["sampler"] == "neighbor"
    assert "precomputed" not in found["samplers"] and "precomputed" in tools.explain("model.name=sgc")["samplers"]
    assert tools.explain("model.name=sgformer")["mixes_globally"]
    assert tools.explain("model.name=cin")["samplers"] == ["full", "graphs"]


@each_architecture()
def test_every_architecture_is_explained(name):
    found = tools.explain(model={"name": name})
    assert found["families"][0] == ZOO[name].family and json.dumps(found, allow_nan=False)
    assert LayerSpec.of(**abbreviate_layer(ZOO[name].layer)) == ZOO[name].layer  # As a search writes it.


def test_explain_reads_a_runs_weights_and_its_graph(store, ranks, tmp_path):
    train(config(f"store={store}", f"run={tmp_path}", "model.name=gprgnn", "train.epochs=3"), ranks)
    found, theta = tools.explain(f"run={tmp_path}"), weights(tmp_path)["stack.0.propagation.0.theta"].numpy()
    assert found["filters"][0]["response"][::4] == pytest.approx(
        [theta.sum(), theta[0], theta @ (-1.0) ** np.arange(11)], abs=1e-6
    )
    assert [(own["channels"], own["rank"]) for own in found["kronecker"]] == [(11, 1)]
    piece = tools.explain(f"store={store}", "model.name=sage", "explain.nodes=400")
    assert piece["graph"]["nodes"] == 400 and not piece["graph"]["whole_store"] and piece["kronecker"][0]["rank"] == 2
    assert "kronecker" in ugnn("explain", f"run={tmp_path}").stdout
    with pytest.raises(JobError, match="no trained model"):
        tools.explain(f"run={tmp_path / 'none'}")


def test_a_local_layer_mixes_globally_where_a_node_hears_all(tmp_path):
    write(
        tmp_path / "tables", nodes={"id": range(9), "label": [0, 1, 0] * 3}, edges={"src": range(1, 9), "dst": [0] * 8}
    )
    assert tools.explain(f"store={build(tmp_path, 1)}", "model.name=gcn")["mixes_globally"]


def expected_profile(store):
    nodes, (src, dst) = Stored(store).nodes("node"), matrix(store)
    y, x, index = torch.tensor(nodes["label"]), torch.tensor(nodes["feat"]), torch.from_numpy(np.stack([src, dst]))
    edge, heard = homophily(index, y), len(np.unique(dst))
    chance = float((torch.bincount(y[index.flatten()]) / index.numel()).square().sum())
    return {
        "edge_homophily": edge,
        "node_homophily": homophily(index, y, method="node") * (dst.max() + 1) / heard,  # It counts the isolated as 0.
        "adjusted_homophily": (edge - chance) / (1 - chance),
        "label_informativeness": normalized_mutual_info_score(y[index.flatten()], y[index.flip(0).flatten()]),
        "feature_homophily": float(torch.cosine_similarity(x[src], x[dst]).mean()),
        "components": connected_components(csr_array((np.ones(len(src)), (src, dst)), (len(y),) * 2))[0],
    }


def assert_profile(store):
    found, expected = tools.profile(f"store={store}", "profile.labels=all"), expected_profile(store)
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    return found


@pytest.mark.parametrize("name", ["cora", "actor", "minesweeper"])
@pytest.mark.parametrize("parts", [1, 5])
def test_homophily_of_real_graphs(real_data, tmp_path, name, parts):
    build_store(DataConfig(dir=str(real_data / name)), PartitionConfig(parts=parts), str(tmp_path))
    published = {"cora": (0.81, 0.77), "actor": (0.22, 0.0), "minesweeper": (0.68, 0.01)}[name]
    found = assert_profile(tmp_path)
    assert (found["edge_homophily"], found["adjusted_homophily"]) == pytest.approx(published, abs=0.01)


@pytest.mark.parametrize("directed", [False, True])
def test_a_graph_in_pieces_with_loops_and_parallel_edges(tmp_path, ranks, directed):
    rng = np.random.default_rng(0)
    src = rng.integers(280, size=700)
    dst = np.where(src < 260, (src + rng.integers(9, size=700)) % 260, rng.integers(260, 280, size=700))
    nodes = {"id": range(300), "label": np.arange(300) // 7 % 3, "feat": rng.normal(size=(300, 4)).tolist()}
    write(tmp_path / "tables", nodes=nodes, edges={"src": src, "dst": dst})
    found, (src, dst) = assert_profile(store := build(tmp_path, 3, directed=directed)), matrix(store)
    both = csr_array((np.ones(2 * len(src)), (np.r_[src, dst], np.r_[dst, src])), (300, 300))
    sizes = np.bincount(piece := connected_components(both)[1])
    inside = both.toarray()[piece == sizes.argmax()][:, piece == sizes.argmax()]
    scale = inside.sum(1) ** -0.5
    assert found["spectral_gap"] == pytest.approx(
        np.linalg.eigvalsh(scale[:, None] * laplacian(inside) * scale)[1], rel=0.02
    )
    assert (found["largest_component"], found["isolated_nodes"]) == (sizes.max(), (sizes == 1).sum())
    assert (found["degree"]["max"], found["degree"]["mean"]) == (np.bincount(dst).max(), len(dst) / 300)
    runs = np.concatenate(list(stream_edges(ShardedGraph(str(store), ranks), [0], size=3)), 1)
    assert sorted(zip(*runs.tolist(), strict=True)) == sorted(zip(src.tolist(), dst.tolist(), strict=True))


def with_other_labels(tables, folder, splits):
    """The same graph, with the labels of these splits moved on by one."""
    nodes = pq.read_table(tables / "nodes.parquet").to_pydict()
    nodes["label"] = [(y + (split in splits)) % 4 for y, split in zip(nodes["label"], nodes["split"], strict=True)]
    write(folder / "tables", nodes=nodes, edges=pq.read_table(tables / "edges.parquet").to_pydict())
    return build(folder, 4)


def test_by_default_only_training_labels_are_read(tables, tmp_path):
    same, other = (with_other_labels(tables, tmp_path / str(len(s)), s) for s in ((), ("val", "test")))
    assert tools.profile(f"store={same}") == tools.profile(f"store={other}")
    all_same, all_other = (tools.profile(f"store={own}", "profile.labels=all") for own in (same, other))
    assert all_same["edge_homophily"] > all_other["edge_homophily"] + 0.05


@pytest.mark.parametrize("name", ["bare", "graphs", "plain-multi", "plain-number", "typed"])
def test_any_store_has_a_profile(stores, name):
    found = json.loads(json.dumps(tools.profile(f"store={stores(name)}"), allow_nan=False))
    assert (found["edge_homophily"] is not None) == (name in ("typed", "graphs"))
    assert found["components"] == 90 if name == "graphs" else 0 < found["spectral_gap"] < 1


def diagnosed(store, ranks, run, *arguments):
    train(config(f"store={store}", f"run={run}", "train.tensorboard=false", *arguments), ranks)
    return tools.diagnose(f"run={run}", "diagnose.probes=4")


@pytest.mark.parametrize("epochs", [1, 60])
def test_a_deep_gcn_oversmooths_and_gcnii_does_not(store, ranks, tmp_path, epochs):
    common = "sampler.name=full", f"train.epochs={epochs}"
    verdicts = {
        (name, layers): diagnosed(
            store, ranks, tmp_path / f"{name}{layers}", f"model={{name: {name}, layers: {layers}}}", *common
        )
        for name, layers in (("gcn", 16), ("gcnii", 16), ("gcn", 2))
    }
    assert [found["oversmoothing"] for found in verdicts.values()] == [True, False, False]
    shallow = verdicts["gcn", 2]
    assert [row["distance"] for row in shallow["distances"]] == [0, 1, 2] and not shallow["oversquashing"]
    groups = shallow["accuracy_by_degree"]
    accuracy = np.average([row["accuracy"] for row in groups], weights=[row["nodes"] for row in groups])
    assert accuracy == pytest.approx(metrics(tmp_path / "gcn2")["val"]["accuracy"])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("typed", ["model.name=hgt"]),
        ("bare", ["task.name=link_prediction"]),
        ("graphs", ["model.name=cin", "task.name=graph_classification"]),
        ("graphs-number", ["model.name=egnn", "task.name=graph_regression"]),
    ],
)
def test_other_tasks_and_domains_are_diagnosed(stores, ranks, tmp_path, name, arguments):
    found = diagnosed(stores(name), ranks, tmp_path, "train.max_steps=2", *arguments)
    assert [row["layer"] for row in found["layers"]] == [0, 1, 2] and json.dumps(found, allow_nan=False)
    assert sum(row["share"] for row in found["distances"]) == pytest.approx(1)


def test_calibration_and_confusions_are_scikit_learns(store, ranks, tmp_path):
    found = diagnosed(store, ranks, tmp_path, "train.epochs=2")
    rows = pq.read_table(tmp_path / "predictions" / "val.parquet").to_pydict()
    is_right = np.equal(rows["label"], rows["prediction"])
    frequencies, probabilities = calibration_curve(is_right, np.max(rows["probabilities"], 1), n_bins=10)
    assert [row["frequency"] for row in found["calibration"]] == pytest.approx(frequencies)
    assert [row["probability"] for row in found["calibration"]] == pytest.approx(probabilities)

    counts = confusion_matrix(rows["label"], rows["prediction"])
    for row in found["confusions"]:
        assert row["examples"] == counts[row["label"], row["prediction"]]
        assert row["share"] == pytest.approx(row["examples"] / counts[row["label"]].sum())
    wrong = sorted(filter(None, counts[~np.eye(4, dtype=bool)]), reverse=True)
    assert wrong and [row["examples"] for row in found["confusions"]] == wrong[:10]


@pytest.mark.parametrize(
    ("name", "arguments", "key", "metric"),
    [
        ("plain-number", [], "error_by_degree", "mae"),
        ("typed", ["task.name=link_prediction", "task.relations=buys"], "mrr_by_degree", "mrr"),
    ],
)
def test_scores_by_degree_average_to_the_runs_own(stores, ranks, tmp_path, name, arguments, key, metric):
    found = diagnosed(stores(name), ranks, tmp_path, "train.max_steps=2", *arguments)
    mean = np.average([row[metric] for row in found[key]], weights=[row["examples"] for row in found[key]])
    assert len(found[key]) > 1 and mean == pytest.approx(metrics(tmp_path)["val"][metric], rel=1e-4)
    assert found["findings"][-1]["name"] == "low degree" and "by degree" in (tmp_path / "report.html").read_text()


def test_the_report_stands_alone_and_users_text_stays_text(store, ranks, tmp_path):
    run = tmp_path / "<img src=x onerror=\"alert('&')\">{{ 7 * 7 }}"
    diagnosed(store, ranks, run, "train.epochs=2")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((run / "report.html").read_text())
    addresses = [value for _, attributes in tags for key, value in attributes if key in ("src", "href")]
    assert len(addresses) == 9 and all(address.startswith("data:image/svg+xml;") for address in addresses)
    assert str(run) in texts and "script" not in dict(tags)
    assert "oversmoothing" in ugnn("diagnose", f"run={run}").stdout
    with pytest.raises(ConfigError, match="overwrite=true"):
        tools.diagnose(f"run={run}", f"diagnose.output={run / 'metrics.json'}")


def test_models_are_filtered_by_family_and_by_what_a_store_can_feed(store, stores):
    def listed(*arguments):
        return {row["name"] for row in list_models(config(*arguments))}

    assert listed("models.family=geometric") == {name for name in ZOO if ZOO[name].family == "geometric"}
    assert "schnet" in listed("models.family=geometric", f"store={stores('graphs')}")
    assert "schnet" not in listed("models.family=geometric", f"store={store}")
    assert "spectral_cnn" in listed("models.family=spectral") - listed("models.family=spectral", "models.large=true")
