"""With no key set, ordinary tables give a good model."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn import metrics as sk

from launch.inference.job import infer
from tests.graphs import Stored, build, write
from tests.jobs import config, metrics, weights
from tests.launch.outputs import inferred, predictions
from tests.sampling.sampled import trainer_for
from unified.scaling import Scaler

COUNT = 1500


def node_store(folder, features, labels):
    src, dst = np.random.default_rng(1).integers(COUNT, size=(2, 3000))
    nodes = {"id": range(COUNT), "feat": np.transpose(features).tolist(), "label": labels}
    write(folder / "tables", nodes=nodes, edges={"src": src, "dst": dst})
    return build(folder)


@pytest.mark.parametrize(
    "distort",
    [
        lambda signal, noise: [signal, 1e6 + 3e5 * noise],
        lambda signal, noise: [1e-6 * signal, noise],
        lambda signal, noise: [2000 + signal, noise],
        lambda signal, noise: [np.exp(4 * signal), noise],
    ],
    ids=["large", "tiny", "offset", "long-tail"],
)
def test_features_of_any_scale_give_a_good_model(tmp_path, fit, distort):
    signal, noise = np.random.default_rng(0).normal(size=(2, COUNT))
    run = fit(node_store(tmp_path, distort(signal, noise), signal > 0), "train.epochs=40")
    assert metrics(run)["test"]["accuracy"] > 0.95


def test_sparse_flags_are_left_alone_and_zeros_stay_zeros():
    rng = np.random.default_rng(0)
    flags, amounts = rng.random((2, 5000)) < 0.05
    columns = [flags, amounts * rng.uniform(500, 900, 5000), rng.normal(50, 10, 5000), rng.random(5000) < 0.9]
    rows, scaler = torch.tensor(np.stack(columns, 1)).float(), Scaler("auto", 4)
    scaler.fit(lambda summarize: torch.stack([summarize(chunk) for chunk in rows.split(700)]))
    scaled = scaler(rows)
    assert torch.equal(scaled[:, [0, 3]], rows[:, [0, 3]]) and torch.equal(scaled[:, 1] == 0, rows[:, 1] == 0)
    assert scaled[amounts, 1].square().mean() == pytest.approx(1, abs=1e-4)
    assert (scaled[:, 2].mean(), scaled[:, 2].std()) == pytest.approx((0, 1), abs=1e-3)


def test_features_near_unit_scale_are_read_in_place(store, ranks):
    trainer = trainer_for(store, ranks)
    assert trainer.config.model.scaling == "none" and trainer.loader.needs.in_place


def test_the_features_of_edges_are_scaled_in_training_and_in_inference(tmp_path, fit, ranks):
    rng = np.random.default_rng(0)
    (src, dst), amounts = np.unique(rng.integers(300, size=(2, 1500)), axis=1), rng.normal(1e6, 1e3, 1500)
    edges = {"src": src, "dst": dst, "feat": amounts[: len(src)]}
    nodes = {"id": range(300), "feat": rng.normal(size=300)}
    write(tmp_path / "tables", nodes=nodes, edges=edges | {"label": edges["feat"] > 1e6})
    run = fit(build(tmp_path, directed=True), "model.name=gine model.dropout=0 train.epochs=60")
    assert metrics(run)["test"]["accuracy"] > 0.95
    rows, test = inferred(run, ranks, **edges), predictions(run)
    by_pair = dict(zip(zip(rows["src"], rows["dst"], strict=True), rows["probabilities"], strict=True))
    expected = [by_pair[pair] for pair in zip(test["src"], test["dst"], strict=True)]
    np.testing.assert_allclose(test["probabilities"], expected, atol=1e-4)


@pytest.mark.parametrize(("rare", "common"), [(1, 0), (0, 1), ("fraud", "ok")])
def test_a_rare_class_is_judged_by_its_average_precision(tmp_path, fit, rare, common):
    signal, noise = np.random.default_rng(0).normal(size=(2, COUNT))
    run = fit(node_store(tmp_path, [signal], np.where(signal + noise > 2.2, rare, common)))
    rows, found = predictions(run), metrics(run)
    is_rare = np.equal(np.array(rows["label"], object), rare)
    scores = np.array(rows["probabilities"])[:, sorted([rare, common]).index(rare)]
    assert found["test"]["average_precision"] == pytest.approx(sk.average_precision_score(is_rare, scores), abs=1e-4)
    assert found["baseline"]["test"]["average_precision"] == pytest.approx(is_rare.mean())


def test_a_rare_class_among_several_is_judged_by_macro_f1(tmp_path, fit):
    signal = np.random.default_rng(0).normal(size=COUNT)
    assert "macro_f1" in metrics(fit(node_store(tmp_path, [signal], np.digitize(signal, [0, 1.8]))))["test"]


def tastes(folder, **more):
    """Users mostly buy the items of their own group."""
    rng = np.random.default_rng(0)
    users = rng.integers(200, size=2500)
    items = np.where(
        rng.random(2500) < 0.95, rng.integers(15, size=2500) * 10 + users % 10, rng.integers(150, size=2500)
    )
    users, items = np.unique([users, items], axis=1)
    write(folder / "tables", edges_user__buys__item={"src": users, "dst": items}, **more)
    return build(folder)


@pytest.mark.parametrize("model", ["", "model.name=lightgcn"])
def test_a_typed_store_without_labels_trains_links_and_beats_popularity(tmp_path, fit, model):
    found = metrics(fit(tastes(tmp_path), model))
    assert found["test"]["mrr"] > 3 * found["baseline"]["test"]["mrr"]


def test_lightgcn_on_users_and_items_is_its_papers_formula(tmp_path, fit, ranks):
    rng = np.random.default_rng(0)
    features = {"user": rng.normal(size=(200, 4)), "item": rng.normal(size=(150, 4))}
    nodes = {f"nodes_{name}": {"id": range(len(x)), "feat": x.tolist()} for name, x in features.items()}
    store = tastes(tmp_path, **nodes)
    run = fit(store, "model.name=lightgcn train.epochs=1")
    infer(config(f"run={run}", "infer.memory=1MB"), ranks)
    adjacency, edges = np.zeros((350, 350)), pq.read_table(tmp_path / "tables" / "edges_user__buys__item.parquet")
    adjacency[edges["src"].to_numpy(), 200 + edges["dst"].to_numpy()] = 1
    adjacency += adjacency.T
    scale = adjacency.sum(1).clip(1) ** -0.5
    trained, encoded = weights(run), []
    for name, x in features.items():
        prefix = f"encoders.{Stored(store).types.index(name)}"
        encoded.append(x @ trained[f"{prefix}.map.weight"].numpy().T + trained[f"{prefix}.activation.bias"].numpy())
    propagation = scale[:, None] * adjacency * scale
    expected = np.mean([np.linalg.matrix_power(propagation, hop) @ np.concatenate(encoded) for hop in range(4)], 0)
    found = [pq.read_table(run / "embeddings" / name).sort_by("id")["embedding"].to_pylist() for name in features]
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)


@pytest.mark.parametrize("model", ["rgcn", "hetero_sage", "hgt"])
def test_old_relations_keep_their_weights_beside_new_ones(tmp_path, fit, ranks, model):
    """The new tables sort first, and join only new nodes, so the old nodes must be embedded as before."""
    given = f"model.name={model} model.hidden=8 task.relations=buys train.epochs=1"
    first = fit(tastes(tmp_path / "day1"), given, "first")
    ends = {"src": [900, 901], "dst": [900, 902]}
    store = tastes(tmp_path / "day2", edges_user__adds__item=ends, edges_brand__makes__item=ends)
    second = fit(store, f"{given} train.init={first} train.lr=0", "second")
    for run in (first, second):
        infer(config(f"run={run}"), ranks)
    before, now = (pq.read_table(run / "embeddings" / "user").sort_by("id")[:200] for run in (first, second))
    np.testing.assert_allclose(now["embedding"].to_pylist(), before["embedding"].to_pylist(), atol=1e-5)


def test_a_decoder_keeps_the_vectors_of_old_relations(tmp_path, fit, ranks):
    first = fit(tastes(tmp_path / "day1"), "task.decoder=distmult train.epochs=2", "first")
    store = tastes(tmp_path / "day2", edges_user__adds__item={"src": range(900, 950), "dst": range(900, 950)})
    second = fit(store, f"train.init={first} train.lr=0 train.epochs=1", "second")
    pairs = {"src": [0, 1], "dst": [149, 148], "relation": ["buys", "buys"]}
    before, now = (inferred(run, ranks, "infer.held_out=true", **pairs)["score"] for run in (first, second))
    assert now == pytest.approx(before, abs=1e-4)
