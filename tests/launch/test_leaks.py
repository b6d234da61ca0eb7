"""Leaks as a kind: what an example must not know can be changed freely, and no prediction for it changes.

Each case draws a random graph from its own seed, trains on it, changes the tables, and compares the predictions of
`ugnn infer` and of the run's scoring before and after.
"""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from launch.inference.job import infer
from launch.training.job import train
from launch.training.setup import set_up
from sampling.data.shards import ShardedGraph
from tests.graphs import build, write
from tests.jobs import config, metrics
from tests.shop import build_shop, draw_shop

NODES, EDGES, LAST_TIME, NOW = 120, 700, 60, 50
BASICS = "device=cpu model.hidden=8 model.dropout=0 train.batch_size=64 train.max_steps=6 train.tensorboard=false"
NODE_TASKS = ["node_classification", "node_regression"]
EDGE_TASKS = ["edge_classification", "edge_regression"]
LINKS = "link_prediction"
SAMPLERS = {
    "plain": ["neighbor", "labor", "shadow", "cluster", "saint", "full", "precomputed"],
    "typed": ["neighbor", "labor", "shadow", "saint", "full"],
    "timed": ["neighbor", "labor"],
    "typed-timed": ["neighbor", "labor"],
}
CASES = [
    (shape, task, sampler)
    for shape, samplers in SAMPLERS.items()
    for index, sampler in enumerate(samplers)
    for task in (NODE_TASKS[index % 2], EDGE_TASKS[index % 2], LINKS)
    if (task, sampler) != (LINKS, "precomputed")
]


class RandomGraph:
    """Labels and edges are random. A typed graph has `bought_by`, which is `buys` reversed."""

    def __init__(self, shape, task, seed, nodes=NODES, edges=EDGES):
        self.rng = rng = np.random.default_rng(seed)
        self.typed, self.timed, self.task = "typed" in shape, "timed" in shape, task
        self.users, self.items = (
            {
                "id": np.arange(nodes),
                "feat": 100 * rng.normal(size=(nodes, 8)),
                "time": rng.integers(LAST_TIME, size=nodes),
            }
            for _ in range(2)
        )
        self.buys, self.knows = self.draw_edges(edges), self.draw_edges(edges // 2)
        self.examples = examples = self.users if task in NODE_TASKS else self.buys
        count = len(examples["time"])
        if task not in NODE_TASKS:  # The ends of an edge exist from the start.
            self.users["time"] *= 0
            self.items["time"] *= 0
        moment = examples["time"] if self.timed else rng.integers(LAST_TIME, size=count)
        examples["split"] = np.array(["train", "val", "test"])[np.digitize(moment, [36, 44])]
        if task != LINKS:
            examples["label"] = self.draw_labels(count)

    def draw_edges(self, count):
        pairs = np.unique(np.sort(self.rng.integers(len(self.users["id"]), size=(count, 2))), axis=0)
        src, dst = pairs[pairs[:, 0] != pairs[:, 1]].T
        return {"src": src.copy(), "dst": dst.copy(), "time": self.rng.integers(1, LAST_TIME, size=len(src))}

    def draw_labels(self, count):
        return self.rng.normal(size=count) if "regression" in self.task else self.rng.integers(2, size=count)

    def build(self, folder, parts=3):
        def columns(table):
            kept = {name: values for name, values in table.items() if self.timed or name != "time"}
            return {name: values.tolist() for name, values in kept.items()}

        tables = {"nodes": self.users, "edges": self.buys}
        if self.typed:
            mirror = {"src": self.buys["dst"], "dst": self.buys["src"]}
            if self.task in EDGE_TASKS:
                mirror["weight"] = np.abs(self.buys["label"]) + 1.0
            tables = {"nodes_user": self.users, "nodes_item": self.items, "edges_user__knows__user": self.knows}
            tables |= {"edges_user__buys__item": self.buys, "edges_item__bought_by__user": mirror}
        write(folder / "tables", **{name: columns(table) for name, table in tables.items()})
        return build(folder, parts, "hash")

    def request(self, rows):
        """The columns that name these examples."""
        names = ["id"] if self.task in NODE_TASKS else ["src", "dst", *["time"] * self.timed]
        return {name: self.examples[name][rows] for name in names}

    def change_test_answers(self):
        """Returns the examples whose predictions must stay."""
        is_test = self.examples["split"] == "test"
        is_changed = is_asked = is_test
        if self.timed and self.task not in NODE_TASKS:  # An earlier edge, with its label, is an example's past.
            is_changed = is_test & (self.examples["time"] >= NOW)
            is_asked = is_test & (self.examples["time"] <= NOW)
        if self.task != LINKS:
            self.examples["label"][is_changed] = self.draw_labels(is_changed.sum())
            return is_asked
        # A link's label is that it exists. Half of them go, and the predictions are asked for all the same.
        kept = ~is_changed | (self.rng.random(len(is_test)) < 0.5)
        self.buys = {name: values[kept] for name, values in self.buys.items()}
        return is_asked

    def change_the_future(self):
        """An edge example must not know even its own moment, and a node example may."""
        is_asked = (self.examples["split"] == "test") & (self.examples["time"] <= NOW)
        first_unknown = NOW + (self.task in NODE_TASKS)
        for nodes in (self.users, self.items):
            nodes["feat"][nodes["time"] > NOW] *= -50
        for name in ("buys", "knows"):
            edges, more = getattr(self, name), self.draw_edges(EDGES // 2)
            more["time"] = self.rng.integers(first_unknown, first_unknown + 2, size=len(more["src"]))
            if "split" in edges:  # They are in no split, and so carry messages in any task.
                more["split"] = np.full(len(more["src"]), None)
            if "label" in edges:
                more["label"] = self.draw_labels(len(more["src"]))
            setattr(self, name, {column: np.concatenate([edges[column], more[column]]) for column in edges})
        return is_asked


def arguments(graph, sampler):
    model = "sign" if sampler == "precomputed" else "rgcn" if graph.typed else "gcn"
    given = [*BASICS.split(), f"task.name={graph.task}", f"sampler.name={sampler}"]
    if not (graph.timed and sampler == "neighbor"):  # The default for times reads the edges' ages and labels too.
        given.append(f"model.name={model}")
    return given + ["sampler.coverage=2"] * (sampler == "saint")


def values_of(table, request):
    """What the model said of each requested example that the table has, by the example's ids."""
    keys = [name for name in request if name != "time"]
    column = next(name for name in ("probabilities", "score", "prediction") if name in table.column_names)
    wanted = set(zip(*(request[key].tolist() for key in keys), strict=True))
    rows = zip(zip(*(table[key].to_pylist() for key in keys), strict=True), table[column].to_pylist(), strict=True)
    return {key: value for key, value in rows if key in wanted}


def inferred(run, store, request, folder, ranks):
    given = [f"run={run}", f"store={store}", f"infer.output={folder / 'output'}", "device=cpu"]
    if "src" in request:
        pq.write_table(pa.table(request), folder / "pairs.parquet")
        given.append(f"infer.pairs={folder / 'pairs.parquet'}")
    infer(config(*given), ranks)
    name = next(name for name in ("pairs", "user", "node") if (folder / "output" / name).exists())
    return values_of(pq.read_table(folder / "output" / name), request)


def scored(run, request):
    return values_of(pq.read_table(run / "predictions").filter(pc.field("split") == "test"), request)


def assert_same(found, expected):
    assert len(found) > 3 and np.ptp(list(expected.values())) > 1e-4
    np.testing.assert_allclose(list(found.values()), [expected[key] for key in found], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("shape", "task", "sampler"), CASES)
def test_what_an_example_must_not_know_changes_no_prediction_for_it(tmp_path, ranks, shape, task, sampler):
    seed = zlib.crc32(f"{shape} {task} {sampler}".encode())
    original = RandomGraph(shape, task, seed)
    given, store, run = arguments(original, sampler), original.build(tmp_path), tmp_path / "run"
    train(config(*given, f"store={store}", f"run={run}"), ranks)
    for change in ["change_test_answers", *["change_the_future"] * original.timed]:
        changed, folder = RandomGraph(shape, task, seed), tmp_path / change
        request = original.request(getattr(changed, change)())
        changed_store = changed.build(folder)
        (folder / "before").mkdir()
        before = inferred(run, store, request, folder / "before", ranks)
        assert_same(inferred(run, changed_store, request, folder, ranks), before)
        # Where the edges are the same, so are the store's numbers and the draws, and training is tested too.
        same_edges = change == "change_test_answers" and task != LINKS
        weights = [] if same_edges else [f"train.init={run}", "train.lr=0", "train.max_steps=1"]
        train(config(*given, *weights, f"store={changed_store}", f"run={folder / 'run'}"), ranks)
        assert_same(scored(run, request), before)
        assert_same(scored(folder / "run", request), before)


def with_label_inputs(graph, sampler):
    return [*arguments(graph, sampler), "model.label_inputs=0.5", "train.lr=0.1"]


@pytest.mark.parametrize(("shape", "sampler"), [("plain", "neighbor"), ("typed", "full"), ("timed", "labor")])
def test_only_training_labels_are_inputs_and_none_is_with_times(tmp_path, ranks, shape, sampler):
    original, run = RandomGraph(shape, NODE_TASKS[0], 0), tmp_path / "run"
    request = original.request(original.users["split"] == "test")
    train(config(*with_label_inputs(original, sampler), f"store={original.build(tmp_path)}", f"run={run}"), ranks)
    predictions = {}
    for flipped in ("held out", "train"):
        changed, folder = RandomGraph(shape, NODE_TASKS[0], 0), tmp_path / flipped
        changed.users["label"] ^= (changed.users["split"] == "train") == (flipped == "train")
        predictions[flipped] = inferred(run, changed.build(folder, parts=2), request, folder, ranks)
    assert_same(predictions["held out"], scored(run, request))
    moved = [np.abs(np.subtract(values, predictions["train"][key])) for key, values in predictions["held out"].items()]
    assert (np.max(moved) > 1e-3) != original.timed


@pytest.mark.parametrize("sampler", ["neighbor", "shadow", "cluster", "saint", "full"])
def test_a_step_shows_the_label_of_none_of_its_examples(tmp_path, ranks, sampler):
    graph = RandomGraph("plain", NODE_TASKS[0], 0)
    store = ShardedGraph(str(graph.build(tmp_path)), ranks)
    setup = set_up(config(*with_label_inputs(graph, sampler)), store, torch.device("cpu"))
    setup.loaders.prepare(3, torch.device("cpu"))
    masks = set()
    for batch in map(setup.loaders.train.batch, range(3)):
        labels = batch.blocks[0].known_labels.numpy()
        shown = batch.inputs["node"][labels >= 0]
        assert len(shown) and len(batch.examples) and not np.isin(batch.examples, shown).any()
        assert np.isin(shown, setup.data.examples["train"].index.local_ids).all()
        assert np.array_equal(labels[labels >= 0], store.node_column("node", "label").take(shown))
        masks.add(frozenset(shown))
    assert len(masks) == 3


@pytest.mark.parametrize(
    ("shape", "method"), [("plain", "dgi"), ("timed", "dgi"), ("timed", "bgrl"), ("typed-timed", "graphmae")]
)
def test_neither_test_labels_nor_later_rows_reach_a_self_supervised_run(tmp_path, ranks, shape, method):
    predictions = []
    for is_changed in (False, True):
        graph, folder = RandomGraph(shape, NODE_TASKS[0], 0), tmp_path / str(is_changed)
        if is_changed:
            graph.change_test_answers()
            for nodes in (graph.users, graph.items) * graph.timed:
                nodes["feat"][nodes["time"] > NOW] *= -1000
        given = [*arguments(graph, "neighbor"), "task.name=self_supervised", f"task.method={method}"]
        train(config(*given, f"store={graph.build(folder)}", f"run={folder / 'run'}"), ranks)
        predictions.append(scored(folder / "run", graph.request(graph.users["time"] <= NOW)))
    assert_same(*predictions)


@pytest.mark.parametrize("cut", ["for each user", "at one time"])
def test_a_recommender_sees_neither_test_edges_nor_what_follows_a_users_cut(tmp_path, ranks, cut):
    """The test edges lead elsewhere, and users do more after their first held-out edge. No validation score moves."""
    runs = []
    for is_changed in (False, True):
        graph, folder = RandomGraph("typed-timed", LINKS, 0, nodes=60), tmp_path / str(is_changed)
        buys, first_held_out = graph.buys, np.full(60, 36)
        if cut == "for each user":
            first_held_out += 3 * np.arange(60)
            buys["time"] += 3 * buys["src"]
        known = set(zip(buys["src"], buys["dst"], strict=True))
        for user in range(60):  # Each user's first held-out edge is at the cut itself.
            item = next(item for item in range(60) if (user, item) not in known)
            row = {"src": user, "dst": item, "time": first_held_out[user], "split": "val"}
            buys |= {name: np.append(values, row[name]) for name, values in buys.items()}
        if is_changed:
            taken = set(zip(buys["src"], buys["dst"], strict=True))
            for row in np.flatnonzero(buys["split"] == "test"):
                free = [item for item in range(60) if (buys["src"][row], item) not in taken]
                buys["dst"][row] = graph.rng.choice(free)
            more = graph.draw_edges(EDGES)
            more["time"] = np.minimum(first_held_out[more["src"]], first_held_out[more["dst"]])
            graph.knows = {name: np.concatenate([values, more[name]]) for name, values in graph.knows.items()}
        given = [*BASICS.split(), "task.metric=ndcg@10", "task.relations=buys", "sampler.fanouts=[-1,-1]"]
        given += [f"train.init={runs[0]}", "train.lr=0", "train.max_steps=1"] if is_changed else []
        train(config(*given, f"store={graph.build(folder)}", f"run={folder / 'run'}"), ranks)
        runs.append(folder / "run")
    order = [("src", "ascending"), ("dst", "ascending")]
    before, after = (pq.read_table(run / "predictions" / "val.parquet").sort_by(order) for run in runs)
    assert before["rank"] == after["rank"] and 0 < before["rank"].null_count < len(before)
    np.testing.assert_allclose(after["score"], before["score"], atol=1e-4)


@pytest.mark.parametrize("shape", ["plain", "typed", "timed"])
def test_links_that_one_task_holds_out_change_no_prediction_of_another(tmp_path, ranks, shape):
    tasks = "tasks.nodes.name=node_classification tasks.links.name=link_prediction tasks.links.negative_count=4"
    predictions = []
    for is_changed in (False, True):
        graph, folder = RandomGraph(shape, NODE_TASKS[0], 0), tmp_path / str(is_changed)
        graph.buys["split"] = np.array(["train", "val", "test"])[np.digitize(graph.buys["time"], [30, NOW + 1])]
        is_test = graph.buys["split"] == "test"
        if is_changed:  # Half of the test edges go.
            kept = ~is_test | (graph.rng.random(len(is_test)) < 0.5)
            graph.buys = {name: values[kept] for name, values in graph.buys.items()}
        given = [*BASICS.split(), *tasks.split(), "train.max_steps=1", *["tasks.links.relations=buys"] * graph.typed]
        # Other edges give other draws, so the second run keeps the weights of the first.
        given += [f"train.init={tmp_path / 'False' / 'run'}", "train.lr=0"] * is_changed
        store, run = graph.build(folder), folder / "run"
        train(config(*given, f"store={store}", f"run={run}"), ranks)
        request = graph.request((graph.users["time"] <= NOW) & (graph.users["split"] == "test"))
        predictions.append(values_of(pq.read_table(run / "predictions" / "nodes"), request))
        infer(config(f"run={run}", "infer.task=nodes", "device=cpu"), ranks)
        output = pq.read_table(run / "embeddings" / "nodes" / ("user" if graph.typed else "node"))
        assert_same(values_of(output, request), predictions[0])
    assert_same(*predictions)


def test_later_rows_shape_no_weight_and_no_scaling(tmp_path, ranks):
    runs = []
    for factor in (1, -1000):
        graph, folder = RandomGraph("typed-timed", NODE_TASKS[0], 0), tmp_path / str(factor)
        for nodes in (graph.users, graph.items):
            nodes["feat"][nodes["time"] > NOW] *= factor
        train(config(*arguments(graph, "neighbor"), f"store={graph.build(folder)}", f"run={folder / 'run'}"), ranks)
        runs.append(scored(folder / "run", graph.request(graph.users["time"] <= NOW)))
    assert_same(*runs)


def test_later_rows_of_typed_columns_shape_no_weight_and_no_scaling(tmp_path, ranks):
    """The list of categories and the counts of terms are over all rows, so the second store takes the first's."""
    runs = []
    for folder in (tmp_path / "first", tmp_path / "changed"):
        graph = RandomGraph("timed", NODE_TASKS[0], 0)
        nodes = graph.users
        numbers = nodes.pop("feat").round().astype(int)
        numbers[nodes["time"] > NOW] *= -7 if runs else 1
        nodes["income"] = np.where(numbers[:, 0] > 50, np.nan, numbers[:, 1] + 1000)
        nodes["day"] = np.datetime64("2000-01-01") + numbers[:, 2]
        nodes["town"] = numbers[:, 3] // 10
        nodes["note"] = np.array([" ".join(f"word{number // 30}" for number in row) for row in numbers[:, 4:]])
        graph.build(folder)
        features = ["income", "day", {"column": "town", "encode": "embedding"}, "note"]
        like = str(tmp_path / "first" / "store") if runs else None
        store = build(folder, 3, "hash", nodes={"node": {"features": features}}, like=like)
        train(config(*arguments(graph, "neighbor"), f"store={store}", f"run={folder / 'run'}"), ranks)
        runs.append(scored(folder / "run", graph.request(nodes["time"] <= NOW)))
    assert_same(*runs)


@pytest.mark.parametrize("has_split", [True, False])
@pytest.mark.parametrize(
    ("shape", "sampler"),
    [("plain", "neighbor"), ("typed", "neighbor"), ("typed", "full"), ("timed", "labor"), ("typed-timed", "neighbor")],
)
def test_random_links_score_at_chance(tmp_path, ranks, shape, sampler, has_split):
    graph = RandomGraph(shape, LINKS, 1, nodes=1500, edges=3000)
    if graph.typed:  # Or low ids would be likelier users, and high ones items.
        pairs = graph.rng.choice(1500**2, len(graph.buys["src"]), replace=False)
        graph.buys["src"], graph.buys["dst"] = np.divmod(pairs, 1500)
    if not has_split:
        del graph.buys["split"]
    for nodes in (graph.users, graph.items):
        nodes["feat"] /= 100
    more = "model.hidden=32 model.layers=1 task.decoder=dot train.batch_size=512 train.max_steps=40 task.metric=roc_auc"
    given = [*arguments(graph, sampler), *more.split(), *["task.relations=buys"] * graph.typed]
    train(config(*given, f"store={graph.build(tmp_path)}", f"run={tmp_path / 'run'}"), ranks)
    assert metrics(tmp_path / "run")["test"]["roc_auc"] == pytest.approx(0.5, abs=0.07)


def test_a_row_is_out_of_reach_until_the_time_that_its_keys_give_it(tmp_path, ranks):
    """Lines and notes have no times. Those of later orders change, and the future gains more of them."""
    said = []
    for is_changed in (False, True):
        tables = draw_shop()
        orders, lines, notes = (tables[name] for name in ("orders", "lines", "notes"))
        is_later = orders["time"][lines["order_id"]] > NOW
        if is_changed:
            lines["amount"][is_later] *= -50
            lines["product_id"][is_later] = 0
            notes["length"][is_later[notes["line_id"]]] *= -50
        folder, is_asked = tmp_path / str(is_changed), (orders["split"] == "test") & (orders["time"] <= NOW)
        store, request = build_shop(folder, tables), {"id": orders["id"][is_asked]}
        if not is_changed:
            given = [*BASICS.split(), "model.name=rgcn", "model.layers=4", "sampler.fanouts=[3,3,3,3]"]
            train(config(*given, f"store={store}", f"run={tmp_path / 'run'}"), ranks)
        infer(config(f"run={tmp_path / 'run'}", f"store={store}", f"infer.output={folder / 'output'}"), ranks)
        said.append(values_of(pq.read_table(folder / "output" / "orders"), request))
    assert_same(*said)
    assert_same(scored(tmp_path / "run", request), said[0])
