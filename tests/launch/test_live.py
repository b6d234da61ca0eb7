"""Live answers against those of a store that is rebuilt with the same nodes and edges."""

import sys
from collections import deque

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from numba.core.dispatcher import Dispatcher

import launch.inference.trained
import partition.build
from launch.inference.live import kept_states
from launch.inference.live.work import TooMuchWork
from partition.errors import DataError
from partition.store.reader import Store
from sampling.data.times import to_real_times
from tests.architectures import each_architecture, takes_blocks
from tests.graphs import write
from tests.launch.live import Case, as_columns, draw_edges, draw_nodes, draw_ring
from tests.shop import LINKS, draw_shop
from unified import ZOO, GlobalReduction

NODES = 150
NEW_PAIRS = [(150, 5), (7, 150), (150, 7), (151, 150), (80, 151), (151, 151), (40, 100), (60, 60), (150, 5)]
"""Both ways between new and stored nodes, between two new and two stored, loops, and a parallel edge."""
NUM_TOUCHED = 9


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def vector(width):
    return lambda rng: rng.normal(size=width).tolist()


def plain_case(folder, ranks, node_columns=None, edge_columns=None, size=NODES, **data):
    rng = np.random.default_rng(0)
    node_columns = {"pos": vector(3)} if node_columns is None else node_columns
    if edge_columns is None:
        edge_columns = {"feat": vector(3), "weight": lambda rng: rng.uniform(0.5, 2)}
    stored = {
        "nodes": draw_nodes(rng, [*range(NODES), *range(200, 50 + size)], **node_columns),
        "edges": draw_edges(rng, draw_ring(rng, NODES, 3 * NODES), **edge_columns),
    }
    new = {
        "nodes": draw_nodes(rng, [150, 151, 152], labelled=False, **node_columns),
        "edges": draw_edges(rng, NEW_PAIRS, **edge_columns),
    }
    return Case(folder, ranks, stored, new, **data)


def typed_case(folder, ranks, **data):
    rng = np.random.default_rng(0)
    stored = {"nodes_a": draw_nodes(rng, range(NODES)), "nodes_b": draw_nodes(rng, range(NODES), labelled=False)}
    new = {name: draw_nodes(rng, [150, 151, 152], labelled=False) for name in stored}
    for number, name in enumerate(["edges_a__likes__b", "edges_b__serves__a", "edges_a__knows__a"]):
        stored[name] = draw_edges(rng, draw_ring(rng, NODES, 2 * NODES))
        new[name] = draw_edges(rng, NEW_PAIRS[number:])
    return Case(folder, ranks, stored, new, **data)


def hold_sums_fixed(case, monkeypatch):
    """Has the next pass take the sums over the whole graph that a pass over the stored one finds."""
    sums, combine = deque(), GlobalReduction.combined
    monkeypatch.setattr(GlobalReduction, "combined", lambda *given: sums.append(combine(*given)) or sums[-1])
    case.serve()
    monkeypatch.setattr(GlobalReduction, "combined", lambda *_: sums.popleft())


def measure_error(case):
    """Returns the largest error of a new node's embedding, as a share of the largest entry of any embedding."""
    ntype = case.additions["nodes"][0].get("type", "node")
    table = pq.read_table(case.rebuild() / ntype).sort_by("id")
    expected = np.array(table["embedding"].to_pylist())
    found = case.ask("embed", [150, 151, 152], type=ntype)["embedding"]
    return np.abs(found - expected[150:153]).max() / np.abs(expected).max()


@each_architecture(takes_blocks)
def test_every_architecture_answers_as_a_rebuilt_store_does(tmp_path, ranks, monkeypatch, name):
    if ZOO[name].family == "heterogeneous":
        case = typed_case(tmp_path, ranks, directed=True, reverse=True)
    elif name == "exphormer":  # A build draws another expander, so the reference keeps that of the stored nodes.
        draw = partition.build.build_expander

        def draw_among_stored(work, graph, *arguments):
            stored = graph.nodes["node"].model_copy(update={"bounds": [0, NODES]})
            return draw(work, graph.model_copy(update={"nodes": {"node": stored}}), *arguments)

        monkeypatch.setattr(partition.build, "build_expander", draw_among_stored)
        case = plain_case(tmp_path, ranks, expander=2)
    else:
        case = plain_case(tmp_path, ranks, directed=True, reverse=True)
    case.train(f"model.name={name}")
    if case.service._model.trained.model.global_support:
        assert measure_error(case) <= NUM_TOUCHED / NODES
        hold_sums_fixed(case, monkeypatch)
    case.assert_equals_rebuilt()


@pytest.mark.parametrize(
    ("arguments", "data"),
    [
        ("model.name=gcn model.layers=3 model.jumping=concat model.label_inputs=0.5 model.norm=batch", {}),
        ("model.name=sage model.layers=3", {"directed": True, "dtype": "float16", "normalize": "row"}),
        ("model.name=gine model.layers=2 task.name=link_prediction", {}),
    ],
    ids=["labels", "directed", "links"],
)
@pytest.mark.exhaustive
def test_stores_and_options(tmp_path, ranks, arguments, data):
    case = plain_case(tmp_path, ranks, **data)
    twice = [case.new["edges"][0] | ends for ends in ({"src": 152, "dst": 20}, {"src": 20, "dst": 152})]
    twice += [twice[0] | {"dst": 30}, twice[1] | {"src": 30, "feat": [1, 2, 3]}]  # These two do not pair off.
    case.new["edges"] += twice
    case.additions["edges"] += twice
    case.train(*arguments.split()).assert_equals_rebuilt()


@pytest.mark.exhaustive
def test_the_error_of_a_sum_over_the_graph_falls_with_its_size(tmp_path, ranks):
    arguments = ["model.name=gcn", "model.norm=graph"]
    small, large = (measure_error(plain_case(tmp_path / str(n), ranks, size=n).train(*arguments)) for n in (150, 3000))
    assert small > 1e-4 and large < min(small / 4, NUM_TOUCHED / 3000)


def test_raw_columns_are_encoded_as_the_stores_were(tmp_path, ranks):
    def pick(*values):
        return lambda rng: values[rng.integers(len(values))]

    columns = {
        "age": pick(20.5, 31.0, 64.0, None, -1.0),
        "town": lambda rng: f"t{rng.integers(40)}",
        "Plan": pick("free", "paid", None),
        "tags": pick(["a"], ["a", "b"], [], ["c"]),
        "bio": pick("likes long walks", "walks the dog", "cooks for the dog", None),
        "born": pick("1990-03-01", "2001-11-30", None),
        "lap": pick("1:26.5", "1:31.0"),
    }
    encodings = {"town": "embedding", "Plan": "one_hot", "tags": "multi_hot", "bio": "text", "born": "timestamp"}
    features = ["feat", "age", {"column": "lap", "encode": "duration"}]
    features += [{"column": column, "encode": encode} for column, encode in encodings.items()]
    case = plain_case(tmp_path, ranks, columns, {}, missing=["-1"], nodes={"node": {"features": features, "time": ""}})
    unseen = {"age": -1, "town": "nowhere", "Plan": "gold", "tags": ["b", "z"], "bio": "the unheard WALKS"}
    for rows in (case.new["nodes"], case.additions["nodes"]):
        rows[0].update(unseen)
        rows[1] = {"id": 151, "feat": [1, 2, 3, 4], "lap": "2:00"}
    case.train("model.name=sage").assert_equals_rebuilt()

    node = case.additions["nodes"][0]
    for change, message in [
        ({"feat": [1, 2]}, "column 'feat': node '150' has .* have 4 values"),
        ({"feat": None}, "column 'feat': node '150' has no value"),
        ({"age": "old"}, "column 'age'"),
        ({"age": {"a": 1}}, "column 'age'"),
        ({"age": 10**30}, "column 'age'"),
        ({"born": "someday"}, "column 'born'"),
        ({"bio": 7}, "column 'bio'"),
        ({"aeg": 30}, "no column 'aeg'; their columns are: feat, age"),
        ({"id": 3}, "has the 'node' id '3' already"),
        ({"type": "user"}, "'user' is no node type"),
    ]:
        with pytest.raises(DataError, match=message):
            case.ask("embed", [150], nodes=[node | change], edges=[])


@pytest.mark.parametrize(
    "arguments",
    [
        "model.name=gcn sampler.recent=false sampler.time_inputs=false",
        "sampler.fanouts=[3,2] sampler.recent=true sampler.time_inputs=true",
        "task.name=edge_classification model.name=unimp sampler.fanouts=[3,2]",
    ],
    ids=["own times", "recent", "earlier labels"],
)
def test_the_rule_of_time_is_trainings(tmp_path, ranks, arguments):
    on_edges = "edge_classification" in arguments
    times = {"time": lambda rng: rng.integers(24) / 2 if on_edges else int(rng.integers(12))}
    labels = {"label": lambda rng: ["bad", "good"][rng.integers(2)]} if on_edges else {}
    case = plain_case(tmp_path, ranks, {} if on_edges else times, times | labels)
    for rows in (case.new["edges"], case.additions["edges"]):
        rows[1]["time"] = 15
    case.train(*arguments.split()).assert_equals_rebuilt()
    if on_edges:  # An edge without a time is of the latest.
        trained = case.service._model.trained
        assert to_real_times(trained.graph, np.array(trained.find_final_view()[1])) == 11.5
        edge = {key: value for key, value in case.new["edges"][0].items() if key != "time"}
        answers = [case.ask("embed", [150], edges=[edge | time]) for time in ({}, {"time": 11.5}, {"time": 3})]
        assert answers[0] == answers[1] != answers[2]


@pytest.mark.exhaustive
def test_foreign_keys_make_edges_and_pass_times_on(tmp_path, ranks):
    tables = {f"nodes_{name}": columns for name, columns in draw_shop().items()}
    tables["nodes_notes"]["id"] = np.arange(150)
    stored = {
        name: [
            dict(zip(columns, row, strict=True)) for row in zip(*(v.tolist() for v in columns.values()), strict=True)
        ]
        for name, columns in tables.items()
    }
    new = {
        "nodes_customers": [{"id": 900, "age": 0.3}],
        "nodes_orders": [
            {"id": 900, "customer_id": 900, "time": 30, "discount": 1.0},
            {"id": 901, "customer_id": 3, "time": 70, "discount": -1.0},
        ],
        "nodes_lines": [
            {"id": 900, "order_id": 900, "product_id": 2, "amount": 0.5},
            {"id": 901, "order_id": 7, "product_id": None, "amount": 0.5},
        ],
        "nodes_notes": [{"id": 900, "line_id": 900, "length": 2.0}, {"id": 901, "length": 1.0}],
    }
    Case(tmp_path, ranks, stored, new, links=LINKS).train().assert_equals_rebuilt()


@pytest.mark.exhaustive
def test_a_relation_that_the_run_hides_stays_hidden(tmp_path, ranks):
    rng = np.random.default_rng(0)
    pairs = np.unique(draw_ring(rng, NODES, 400), axis=0)
    stored = {name: draw_nodes(rng, range(NODES), labelled=False) for name in ("nodes_a", "nodes_b")}
    stored["edges_a__rates__b"] = draw_edges(rng, pairs, label=lambda rng: int(rng.integers(2)))
    stored["edges_a__loves__b"] = draw_edges(rng, pairs[::2])
    new = {"nodes_a": draw_nodes(rng, [150], labelled=False)}
    new["edges_a__rates__b"] = draw_edges(rng, [(150, 3), (150, 9)], label=lambda rng: 1)
    new["edges_a__loves__b"] = draw_edges(rng, [(150, 3)])
    case = Case(tmp_path, ranks, stored, new).train("task.name=edge_classification")
    case.assert_equals_rebuilt()
    rates, _, loves = case.additions["edges"]
    answers = [case.ask("embed", [150], type="a", edges=edges) for edges in ([], [loves], [rates])]
    assert answers[0] == answers[1] != answers[2]


def ratings_case(folder, ranks, **data):
    rng = np.random.default_rng(0)
    pairs = np.unique(draw_ring(rng, 40, 300), axis=0)
    stored = {"edges_user__rates__item": draw_edges(rng, pairs)}
    new = {"edges_user__rates__item": draw_edges(rng, [(50, 3), (50, 4), (51, 20), (51, 22), (7, 30), (9, 60)])}
    case = Case(folder, ranks, stored, new, **data)
    case.additions["nodes"] = [{"id": 50, "type": "user"}, {"id": 51, "type": "user"}, {"id": 60, "type": "item"}]
    return case


def test_a_new_node_without_features_starts_from_its_neighbours(tmp_path, ranks, monkeypatch):
    case = ratings_case(tmp_path, ranks).train("task.metric=ndcg@10")
    stored, new = (as_columns(tables["edges_user__rates__item"]) for tables in (case.stored, case.new))
    load = launch.inference.trained.load_embeddings

    def load_and_start(folder, names, table, matrices):
        count = load(folder, names, table, matrices)
        ids = table.graph.user_ids(table.graph.nodes(table.kind), table.graph.local_nodes(table.kind)).to_pylist()
        own, other = ("src", "dst") if table.kind == "user" else ("dst", "src")
        weight = table.weight.detach()
        for node in set(new[own]) - set(stored[own]):
            neighbors = [v for u, v in zip(new[own], new[other], strict=True) if u == node]
            alike = [
                [ids.index(u) for u, v in zip(stored[own], stored[other], strict=True) if v == w] for w in neighbors
            ]
            weight[ids.index(node)] = torch.stack([weight[rows].mean(0) for rows in alike]).mean(0)
        return count

    monkeypatch.setattr(launch.inference.trained, "load_embeddings", load_and_start)
    case.assert_equals_rebuilt()


@pytest.mark.parametrize(
    ("arguments", "data"),
    [("task.metric=ndcg@10", {}), ("task.name=link_prediction task.decoder=mlp model.name=rgcn", {"directed": True})],
    ids=["cosine", "directed"],
)
def test_recommendations_are_those_of_top_k(tmp_path, ranks, monkeypatch, arguments, data):
    monkeypatch.setattr("launch.inference.live.recommender._VALUES_AT_ONCE", 500)
    case = ratings_case(tmp_path, ranks, **data).train(*arguments.split())
    with_new = case.ask("recommend", [50, 51, 7, 50], k=100)
    lists = list(map(set, with_new["neighbors"]))
    everything = {*range(40), 60}
    assert lists[0] == lists[3] == everything - {3, 4} and lists[1] == everything - {20, 22} and 30 not in lists[2]
    assert with_new["neighbors"][0][:10] != with_new["neighbors"][1][:10]

    case.new, case.additions = {}, {}
    expected = pq.read_table(case.rebuild("infer.top_k=5")).sort_by([("src", "ascending"), ("rank", "ascending")])
    found = case.ask("recommend", list(range(40)), k=5)
    assert np.ravel(found["neighbors"]).tolist() == expected["dst"].to_pylist()
    np.testing.assert_allclose(np.ravel(found["scores"]), expected["score"], atol=1e-4)
    case.serve("serve.max_pairs=100")
    with pytest.raises(TooMuchWork, match="at most 2 users"):
        case.ask("recommend", [1, 2, 3])


@pytest.mark.exhaustive
def test_timed_recommendations_read_the_pairs_history(tmp_path, ranks):
    times = {"time": lambda rng: int(rng.integers(50))}
    case = plain_case(tmp_path, ranks, {}, times, directed=True, reverse=True)
    for rows in (case.new["edges"], case.additions["edges"]):
        rows[:] = [row | {"time": 49} for row in rows]
    case.train("task.name=link_prediction")
    assert case.service._model.trained.meta.target.pair_width
    expected = pq.read_table(case.rebuild("infer.top_k=200"), filters=[("src", "==", 150)]).to_pydict()
    found = case.ask("recommend", [150], k=200)
    scores = dict(zip(found["neighbors"][0], found["scores"][0], strict=True))
    assert scores.keys() == set(expected["dst"])
    assert scores[151] == pytest.approx(expected["score"][expected["dst"].index(151)], abs=1e-4)


def test_a_request_computes_only_what_it_changes_and_needs(tmp_path, ranks, monkeypatch):
    case = plain_case(tmp_path, ranks, {}, {}).train("model.name=sage", "model.layers=3", "model.scaling=none")
    node, fingerprint = case.additions["nodes"][:1], Store(case.store).manifest.fingerprint
    edges = [{"src": 150, "dst": 5}, {"src": 150, "dst": 70}]
    alone = case.ask("embed", [150, 5, 120], nodes=node, edges=edges)
    case.ask("embed", [150, 5, 120])
    computed, compute = [], kept_states._compute_chunks

    def count_rows(recipe, chunks, patched):
        computed.append(sum(len(chunk.nodes) for chunk in chunks))
        return compute(recipe, chunks, patched)

    monkeypatch.setattr(kept_states, "_compute_chunks", count_rows)
    assert case.ask("embed", [150, 5, 120], nodes=node, edges=edges) == alone
    computed.clear()
    case.ask("embed", [150, 120], nodes=node, edges=edges)
    assert computed == [3, 3, 1]
    Store(case.store).verify()
    assert Store(case.store).manifest.fingerprint == fingerprint
    case.serve("serve.max_work=20")
    with pytest.raises(TooMuchWork, match=r"serve\.max_work"):
        case.ask("embed", [150])


def test_the_first_request_imports_and_compiles_nothing(tmp_path, ranks):
    def list_kernels():
        modules = [
            module
            for name, module in list(sys.modules.items())
            if name.startswith(("unified", "sampling", "partition"))
        ]
        kernels = {value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)}
        return {(kernel.__name__, str(signature)) for kernel in kernels for signature in kernel.signatures}

    case = plain_case(tmp_path, ranks).train("model.name=sage")
    modules, kernels = set(sys.modules), list_kernels()
    case.ask("predict", [150, 3])
    assert set(sys.modules) == modules and list_kernels() == kernels


@pytest.mark.exhaustive
def test_a_label_table_and_dates(tmp_path, ranks):
    def draw_date(rng):
        return f"2024-03-{rng.integers(1, 29):02d}"

    rng = np.random.default_rng(1)
    case = plain_case(tmp_path, ranks, {}, {"when": draw_date})
    labels = [{"id": node, "time": draw_date(rng), "label": int(rng.integers(2))} for node in range(NODES)]
    write(tmp_path, labels=as_columns(labels))
    case.train(f"task.labels={tmp_path / 'labels.parquet'}", "task.label_delay=1d")
    assert case.service._model.trained.meta.time_inputs.labels.node_type == 0
    case.assert_equals_rebuilt()
