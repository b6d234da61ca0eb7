"""`ugnn explain` of predictions: that they are `ugnn infer`'s, and that the causes are the true ones."""

import json
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from launch import console, tools
from launch.api import Job
from launch.errors import ConfigError
from launch.inference.job import infer
from launch.training.job import train
from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from tests.architectures import each_architecture, takes_blocks
from tests.graphs import build, write
from tests.jobs import config, ugnn, weights
from tests.launch import cases
from tests.launch.test_catalogue import stored
from unified import Graph, Model

slow = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def joined(ranks):
    """The tools join the process group that the other tests have."""


def explained(run, *arguments, **options):
    return tools.explain(f"run={run}", *arguments, explain=options)["predictions"]


def inferred(run, ranks, key, table):
    """The rows that `ugnn infer` writes for a table."""
    output = infer(config(f"run={run}", f"infer.{key}={table}"), ranks)["output"]
    return pq.read_table(sorted(run.glob(f"{output.rpartition('/')[2]}/*/*.parquet"))).to_pylist()


def assert_agrees(found, row):
    expected = row["prediction" if "prediction" in row else "score"]
    assert found["prediction"] == (pytest.approx(expected, abs=2e-4) if isinstance(expected, float) else expected)
    if "probabilities" in row:
        assert found["probability"] == pytest.approx(max(row["probabilities"]), abs=2e-4)


def assert_adds_up(found):
    """It must list all the effects. A wrong or a lost gradient would leave a gap."""
    for name, baseline in (("edges", "score_without_edges"), ("columns", "score_without_features")):
        effects = np.array([row["effect"] for row in found[name]])
        slack = 0.06 * max(abs(effects).sum(), abs(found["score"] - found[baseline])) + 2e-4 * abs(found["score"])
        assert effects.sum() == pytest.approx(found["score"] - found[baseline], abs=slack), name


_QUICK = "columns temporal label-inputs kernelized edge-classes recommend graph-classes"
_SLOW = "label-table edge-history saint-edge foreign-keys tasks links-temporal links-typed graph-numbers"
_EXHAUSTIVE = """gcn typed temporal-draws time-encoding label-inputs-typed precomputed norms filter edge-numbers links
links-full links-learnable links-lightgcn graph-batch-norm"""
CASES = [
    *_QUICK.split(),
    *(pytest.param(name, marks=slow) for name in _SLOW.split()),
    *(pytest.param(name, marks=exhaustive) for name in _EXHAUSTIVE.split()),
]


@pytest.mark.parametrize("name", CASES)
def test_the_explained_prediction_is_the_inferred_one(stores, ranks, tmp_path, name):
    store = stores(cases.CASES[name][0])
    arguments = [word for word in cases.arguments(name, store, tmp_path) if not word.startswith("infer.top_k")]
    train(config(*arguments, "train.max_steps=4", "train.tensorboard=false"), ranks)
    run = tmp_path / name
    examples = pq.read_table(run / "predictions" / ("nodes" if name == "tasks" else "") / "val.parquet")[:2]
    request = examples.select([key for key in ("id", "src", "dst", "time") if key in examples.column_names]).to_pydict()
    if name in ("temporal", "foreign-keys"):  # Each node then has its own time.
        request.pop("time", None)
    if name.startswith("edge"):
        request["feat"] = [[0.5], [-2.0]]
    table = write(tmp_path, request=request) / "request.parquet"

    found = explained(run, top=10**6, steps=12, **{"pairs" if "src" in request else "ids": str(table)})
    if name.startswith(("graph", "tasks")):
        rows = examples.to_pylist()
    else:
        rows = inferred(run, ranks, "pairs" if "src" in request else "nodes", table)
    if name in ("kernelized", "edge-history"):
        sampled = explained(run, steps=2, messages=4, **{"pairs" if "src" in request else "ids": str(table)})
        assert any(own["receptive_field"]["sampled"] for own in sampled)
        assert [own["score"] for own in sampled] == pytest.approx([own["score"] for own in found], abs=1e-4)
    assert len(found) == 2 and json.dumps(found, allow_nan=False)
    for own in found:
        (row,) = (row for row in rows if own["id"] == row.get("id", [row.get("src"), row.get("dst")]))
        assert_agrees(own, row)
        if name == "typed":  # HAN divides one sum of messages by another, which stays the same as all fade.
            assert any("Trust their order" in note for note in own["notes"])
        else:
            assert_adds_up(own)
        assert own["features"] and bool(own["edges"]) == bool(own["receptive_field"]["edges"])
        if "time" in own:
            assert all(
                edge["time"] is None or edge["time"] < own["time"] + (name == "temporal") for edge in own["edges"]
            )


REFUSED = {"h2gcn", "sage_lstm", "hetgnn"}
"""Of the architectures that run on blocks."""


@pytest.mark.catalogue
@each_architecture()
def test_every_architecture_is_explained_or_refused_by_name(tmp_path, ranks, name):
    _, store = stored(tmp_path, name)
    arguments = f"model.name={name}", "model.hidden=8", "model.heads=2", "train.max_steps=1", "train.tensorboard=false"
    train(config(f"store={store}", f"run={tmp_path / 'run'}", *arguments), ranks)
    row = pq.read_table(tmp_path / "run" / "predictions" / "val.parquet")[:1].to_pylist()[0]
    try:
        (found,) = explained(tmp_path / "run", ids=[row["id"]], top=10**6, steps=8)
    except ConfigError as error:
        assert f" of {name} " in str(error) and "cannot be explained: its" in str(error)
        assert name in REFUSED or not takes_blocks(name), error
        return
    assert_agrees(found, row)
    assert name not in REFUSED
    if not any("miss" in note for note in found["notes"]):
        assert_adds_up(found)


def test_a_linear_models_effects_are_its_terms(tmp_path):
    """Z = A X W, so an edge's effect is its own term. Edges are listed as they were given, whatever carries them."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 3)).astype(np.float32)
    src, dst = np.divmod(rng.choice(1600, 150, replace=False), 40)
    nodes = {"id": [f"{i:03d}" for i in range(40)], "feat": x.tolist(), "label": 50 + 7 * rng.normal(size=40)}
    write(tmp_path / "tables", nodes=nodes, edges={"src": [f"{i:03d}" for i in src], "dst": [f"{i:03d}" for i in dst]})
    run = tmp_path / "run"
    Job(
        store=str(build(tmp_path, 3, directed=True)),
        run=str(run),
        model={"layer": {"propagation": "adjacency"}, "layers": 1, "scaling": "none"},
        train={"epochs": 2, "tensorboard": False},
    ).train()
    saved = {name: tensor.double().numpy() for name, tensor in weights(run).items()}
    (matrix,) = (tensor for name, tensor in saved.items() if "message" in name)
    deviation = safetensors.torch.load_file(run / "best.safetensors")["head/objective.deviation"].item()
    terms = x * (saved["readout.weight"] @ matrix) * deviation

    (found,) = tools.explain(f"run={run}", "explain.ids=[007]", "explain.top=100")["predictions"]
    senders = src[dst == 7]
    assert found["id"] == "007" and len(senders) > 2
    assert {(edge["src"], edge["dst"]): edge["effect"] for edge in found["edges"]} == pytest.approx(
        {(f"{j:03d}", "007"): terms[j].sum() for j in senders}, abs=1e-4
    )
    assert {(row["id"], row["column"], row["element"]): row["effect"] for row in found["features"]} == pytest.approx(
        {(f"{j:03d}", "feat", k): terms[j, k] for j in senders for k in range(3)}, abs=1e-4
    )
    assert all(row["value"] == pytest.approx(x[int(row["id"]), row["element"]]) for row in found["features"])
    for name in ("edges", "features", "nodes", "columns"):
        importances = [row["importance"] for row in found[name]]
        assert importances == sorted((abs(row["effect"]) for row in found[name]), reverse=True)


def write_informants(folder, count=300):
    """Each person has six contacts, and takes the colour of the only one that is not grey."""
    rng = np.random.default_rng(0)
    labels = rng.choice(["red", "blue"], count)
    informants = 6 * np.arange(count) + rng.integers(6, size=count)
    colours = np.full(7 * count, "grey")
    colours[count + informants] = labels
    ids = [f"p{i}" for i in range(count)] + [f"c{i}" for i in range(6 * count)]
    nodes = {
        "id": ids,
        "eyeColour": colours,
        "town": rng.choice(["Oslo", "Lima", "Pune"], len(ids)),
        "income": rng.normal(5e4, 1e4, len(ids)).round(),
        "label": [*labels, *[None] * (6 * count)],
    }
    edges = {"src": ids[count:], "dst": np.repeat(ids[:count], 6)}
    (folder / "tables").mkdir()
    for name, columns in (("nodes", nodes), ("edges", edges)):
        pyarrow.csv.write_csv(pa.table(columns), folder / "tables" / f"{name}.csv")
    return {f"p{i}": f"c{informant}" for i, informant in enumerate(informants)}


@pytest.mark.parametrize(
    "name", ["sage", *(pytest.param(name, marks=exhaustive) for name in ("gcn", "gatv2", "gin", "pna"))]
)
def test_a_planted_edge_and_column_come_first(tmp_path, fit, name):
    informants = write_informants(tmp_path)
    run = fit(build(tmp_path), f"model.name={name} train.epochs=40 train.batch_size=64")
    rows = pq.read_table(run / "predictions" / "test.parquet")[:30].to_pylist()
    found = explained(run, ids=[row["id"] for row in rows], steps=8)

    edges = [(own["edges"][0]["src"], own["edges"][0]["dst"]) == (informants[own["id"]], own["id"]) for own in found]
    columns = [
        [own["features"][0][key] for key in ("id", "column", "value")]
        == [informants[own["id"]], "eyeColour", row["label"]]
        for own, row in zip(found, rows, strict=True)
    ]
    print(f"{name}: edges {np.mean(edges):.2f}, columns {np.mean(columns):.2f} of {len(found)}")
    assert np.mean(edges) >= 0.9 and np.mean(columns) >= 0.9
    assert all(len(own["edges"]) == 6 for own in found)  # Both directions are the one edge.


@slow
def test_a_planted_path_is_found_against_the_edges_direction(tmp_path, fit):
    """A customer's loss is the risk of the one risky shop among those of its cards. Messages take the reverses."""
    rng = np.random.default_rng(0)
    count = 300
    risky = 6 * np.arange(count) + rng.integers(6, size=count)
    risk = np.zeros(6 * count)
    risk[risky] = rng.choice([-1, 1], count) * rng.uniform(1, 2, count)
    write(
        tmp_path / "tables",
        nodes_customer={"id": range(count), "age": rng.normal(size=count), "label": 100 * risk[risky]},
        nodes_card={"id": range(2 * count), "limit": rng.normal(size=2 * count)},
        nodes_shop={"id": range(6 * count), "risk": risk, "size": rng.normal(size=6 * count)},
        edges_customer__owns__card={"src": np.arange(2 * count) // 2, "dst": range(2 * count)},
        edges_card__used_at__shop={"src": np.arange(6 * count) // 3, "dst": range(6 * count)},
    )
    run = fit(build(tmp_path), "train.epochs=40 train.batch_size=64")
    found = explained(run, ids=pq.read_table(run / "predictions" / "test.parquet")["id"][:20].to_pylist(), steps=8)

    paths, columns = [], []
    for own in found:
        shop = int(risky[own["id"]])
        top = {(edge["src"], edge["relation"], edge["dst"]) for edge in own["edges"][:2]}
        paths.append(top == {(own["id"], "owns", shop // 3), (shop // 3, "used_at", shop)})
        columns.append([own["features"][0][key] for key in ("type", "id", "column")] == ["shop", shop, "risk"])
    print(f"paths {np.mean(paths):.2f}, columns {np.mean(columns):.2f} of {len(found)}")
    assert np.mean(paths) >= 0.9 and np.mean(columns) >= 0.9


@pytest.mark.parametrize("name", [pytest.param("gcn", marks=slow), pytest.param("gat", marks=exhaustive)])
def test_removing_the_top_edges_of_cora_matters_more_than_removing_others(real_data, tmp_path, fit, name):
    """The edges are really removed, from the raw tables, and the model is run on the whole graph in memory."""
    build_store(DataConfig(dir=str(real_data / "cora")), PartitionConfig(parts=2), str(tmp_path / "store"))
    run = fit(tmp_path / "store", f"model.name={name} model.scaling=none model.hidden=16")
    nodes = pq.read_table(real_data / "cora" / "nodes.parquet").sort_by("id").to_pydict()
    row_of = {node: row for row, node in enumerate(nodes["id"])}
    edges = pq.read_table(real_data / "cora" / "edges.parquet").to_pydict()
    pairs = {frozenset((row_of[src], row_of[dst])) for src, dst in zip(edges["src"], edges["dst"], strict=True)}
    x = torch.tensor(nodes["feat"]).float()
    model = Model(config(f"config={run / 'config.yaml'}").model, x.shape[1], 7).eval()
    model.load_state_dict(weights(run))

    places = {pair: place for place, pair in enumerate(pairs)}
    ends = np.array([sorted(pair) for pair in pairs])

    @torch.no_grad()
    def predict(node, removed):
        src, dst = torch.from_numpy(np.delete(ends, [places[pair] for pair in removed], 0)).T
        return model(Graph.from_edges(torch.cat([src, dst]), torch.cat([dst, src]), len(x)), x)[node].softmax(0)

    rng = np.random.default_rng(0)
    tested = pq.read_table(run / "predictions" / "test.parquet")["id"].to_pylist()
    changes = []
    for own in explained(run, ids=rng.choice(tested, 30, replace=False).tolist(), top=10**6, steps=8):
        node = row_of[own["id"]]
        ranked = [frozenset((row_of[edge["src"]], row_of[edge["dst"]])) for edge in own["edges"]]
        assert set(ranked) <= pairs and len(set(ranked)) == len(ranked)
        touching = [pair for pair in ranked if node in pair]
        count = (len(touching) + 2) // 3
        before = predict(node, set())
        assert before.argmax() == own["prediction"]
        choices = ranked[:count], rng.permutation(ranked)[:count], rng.permutation(touching)[:count]
        changes.append([float((predict(node, set(removed)) - before).abs().sum() / 2) for removed in choices])
    top, any_edges, own_edges = np.mean(changes, 0)
    print(f"{name}: top {top:.3f}, random in the field {any_edges:.3f}, random at the node {own_edges:.3f}")
    assert top > 2 * any_edges and top > own_edges


def test_a_hub_is_sampled_and_its_prediction_stays_exact(tmp_path, fit):
    rng = np.random.default_rng(0)
    count = 600
    nodes = {"id": range(count), "feat": rng.normal(size=(count, 2)).tolist(), "label": rng.normal(size=count)}
    edges = {"src": [*range(1, count), 2, 3], "dst": [0] * (count - 1) + [1, 1]}
    write(tmp_path / "tables", nodes=nodes, edges=edges)
    run = fit(build(tmp_path), "model.name=sage train.epochs=1")

    whole = explained(run, ids=[1, 0], top=10**6, steps=4)
    sampled = explained(run, ids=[1, 0], top=10**6, steps=4, messages=200)
    for exact, own in zip(whole, sampled, strict=True):
        assert exact["receptive_field"] == {"edges": count + 1, "sampled": False} and not exact["notes"]
        assert own["receptive_field"]["sampled"] and 10 < own["receptive_field"]["edges"] <= 200
        assert own["prediction"] == pytest.approx(exact["prediction"], abs=1e-5)
        assert "explain.messages=200" in own["notes"][0]
    near = [{edge["src"]: edge["effect"] for edge in own[0]["edges"] if edge["dst"] == 1} for own in (whole, sampled)]
    assert set(near[1]) == {0, 2, 3} and near[1][2] == pytest.approx(near[0][2], rel=0.2)


def test_parallel_edges_are_told_apart_by_their_dates(tmp_path, fit):
    rng = np.random.default_rng(0)
    times = np.datetime64("2024-01-01T00:00:00") + rng.permutation(400) * np.timedelta64(1, "h")
    edges = {"src": rng.integers(6, size=400), "dst": 6 + rng.integers(30, size=400), "time": times}
    write(tmp_path / "tables", edges=edges)
    run = fit(build(tmp_path), "task.name=link_prediction task.candidates=5 model.layers=1 train.epochs=1")

    (found,) = explained(run, pairs=[[0, 7]], time="2024-01-03", top=1000)
    given = {(src, dst, str(time)) for src, dst, time in zip(*edges.values(), strict=True)}
    earlier = {edge for edge in given if edge[2] < "2024-01-03" and (edge[0] == 0 or edge[1] == 7)}
    assert found["time"] == "2024-01-03T00:00:00" and len({edge[:2] for edge in earlier}) < len(earlier)
    assert {(*sorted((edge["src"], edge["dst"])), edge["time"]) for edge in found["edges"]} == earlier


def test_the_page_stands_alone_and_users_text_stays_text(tmp_path, ranks, capsys):
    hostile = "</svg><img src=x onerror=\"alert('&')\">{{ 7 * 7 }}[bold]"
    ids = [f"{i}{hostile}" for i in range(30)]
    nodes = {"id": ids, hostile: np.random.default_rng(0).normal(size=30), "label": ["<b>", "<i>"] * 15}
    write(tmp_path / "tables", nodes=nodes, edges={"src": ids[1:], "dst": ids[:-1]})
    job = Job(store=str(build(tmp_path)), run=str(tmp_path / "run"), train={"epochs": 1, "tensorboard": False})
    job.train()
    found = job.explain(ids=[ids[5]], label="<i>")

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "run" / "explanation.html").read_text())
    assert found["page"] == str(tmp_path / "run" / "explanation.html") and found["predictions"][0]["label"] == "<i>"
    assert {"svg", "path"} <= set(dict(tags)) and not {"script", "img", "b", "i", "link"} & set(dict(tags))
    assert not [key for _, attributes in tags for key, _ in attributes if key in ("src", "href", "onerror")]
    assert {ids[3], ids[7], hostile} <= {text.strip() for text in texts}

    console.report(tools.tool("explain", Job(run=found["run"], explain={"ids": [ids[5]]}).config), "table")
    assert "[bold]" in capsys.readouterr().out


def test_mistakes_are_named(store, fit, tmp_path):
    run = fit(store, "train.epochs=1")
    mistakes = {
        "explain.ids=[5,nobody]": "explain.ids has 1 ids that are not among the store's 'node' nodes: 'nobody'",
        "explain.ids=[]": "explain.ids is empty",
        "explain.pairs=[[1]]": r"a list of \[src, dst\]",
        "explain.ids=[5] explain.pairs=[[1,2]]": "not both",
        "explain.ids=[5] explain.label=cat": "the choices are 0, 1, 2, 3",
        "explain.ids=[5] explain.time=3": "do not depend on a time",
        f"explain.ids=[5] explain.output={run / 'metrics.json'}": "overwrite=true",
        f"explain.ids=[{','.join(map(str, range(1001)))}]": "at most 1,000",
    }
    for arguments, message in mistakes.items():
        with pytest.raises(ConfigError, match=message):
            tools.explain(f"run={run}", *arguments.split())
    with pytest.raises(ConfigError, match="link_prediction predicts pairs"):
        explained(fit(store, "task.name=link_prediction train.max_steps=1 task.candidates=2", "links"), ids=[5])
    with pytest.raises(ConfigError, match="self_supervised cannot be explained"):
        explained(fit(store, "task.name=self_supervised task.probe=false train.max_steps=1", "free"), ids=[5])
    with pytest.raises(ConfigError, match="sage_lstm cannot be explained: its propagation `lstm`"):
        explained(fit(store, "model.name=sage_lstm model.hidden=4 train.max_steps=1", "lstm"), ids=[5])
    assert explained(tmp_path / "free", pairs=[[5, 6]])[0]["edges"]


@exhaustive
def test_the_command_prints_tables_or_json(store, fit):
    run = fit(store, "train.epochs=1")
    (found,) = json.loads(ugnn("explain", f"run={run}", "explain.ids=[1234]", "format=json").stdout)["predictions"]
    assert found["id"] == 1234 and {"src", "dst", "relation", "importance"} <= set(found["edges"][0])
    assert {"id", "column", "importance"} <= set(found["features"][0])
    assert "1234: edges" in ugnn("explain", f"run={run}", "explain.ids=[1234]").stdout
