"""Inference: hubs, budgets, lists of nodes and of pairs, other ranks, kills, and S3."""

import json
import os
import shutil

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from torch.profiler import profile

from launch.api import Job
from launch.inference.layerwise import LayerwisePass
from launch.models.build import stored_features
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import JobError
from tests import jobs
from tests.graphs import Stored, build, write
from tests.jobs import embeddings
from tests.launch.test_catalogue import stored
from tests.launch.test_recovery import running, wait_for
from tests.launch.test_tasks import edge_tables, head
from tests.sampling.sampled import matrix
from unified import FEATURE_MAPS, ZOO, GlobalReduction, Graph, Model, ModelConfig
from unified.slots.propagation.kernelized import Kernelized

BASICS = "device=cpu model.hidden=8 model.heads=2 train.max_steps=3"


@pytest.fixture
def trained(tmp_path, ranks):
    """Trains a run, and returns the function that embeds with it."""

    def trained(store, arguments="", run="run"):
        given = [f"store={store}", f"run={tmp_path / run}", *BASICS.split(), *arguments.split()]
        Job(*given, ranks=ranks).train()
        return lambda *more: Job(*given, "overwrite=true", *more, ranks=ranks).infer()["output"]

    return trained


def assert_same(folder, reference, kinds=("node",)):
    for kind in kinds:
        ours, theirs = (pq.read_table(f"{own}/{kind}").sort_by("id") for own in (folder, reference))
        assert ours["id"] == theirs["id"]
        np.testing.assert_allclose(*(table["embedding"].to_pylist() for table in (ours, theirs)), atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    count, folder = 1_000_001, tmp_path_factory.mktemp("hub")
    nodes = {"id": np.arange(count), "feat": np.random.default_rng(0).normal(size=count).astype(np.float32)}
    write(folder / "tables", nodes=nodes, edges={"src": np.arange(1, count), "dst": np.zeros(count - 1, int)})
    return build(folder, 2, "hash", directed=True)


@pytest.mark.parametrize(("available", "num_warnings"), [(800, 0), (799, 1)])
def test_states_beyond_the_hosts_memory_are_named_once(tmp_path, ranks, monkeypatch, caplog, available, num_warnings):
    nodes = {"id": np.arange(25), "feat": np.ones(25, np.float32)}
    write(tmp_path / "tables", nodes=nodes, edges={"src": np.arange(24), "dst": np.arange(1, 25)})
    graph = ShardedGraph(str(build(tmp_path, 2, "hash")), ranks)
    model = Model(ModelConfig(name="sage", hidden=8, layers=3), 1, 2).eval()
    caplog.set_level("WARNING", "launch")
    memory = psutil.virtual_memory()._replace(available=available)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    list(LayerwisePass(model, graph, stored_features(graph), 10**6, torch.device("cpu")).run(lambda share: None))
    assert caplog.text.count("use more hosts, or a smaller model.hidden") == num_warnings


@pytest.mark.parametrize("name", ["sage", "gat", "pna"])
def test_a_hub_of_a_million_under_a_budget_smaller_than_its_neighbourhood(hub, ranks, name):
    graph, memory = ShardedGraph(str(hub), ranks), 24 * 10**6
    torch.manual_seed(0)
    model = Model(ModelConfig(name=name, hidden=8, heads=2, layers=1, encoder="linear"), 1, 2).eval()
    x = np.concatenate(list(graph.node_column("node", "feat").pieces.values()))
    centre = np.flatnonzero(np.diff(graph.spans[0].take(np.arange(len(x)))))
    exact = LayerwisePass(model, graph, stored_features(graph), memory, torch.device("cpu"), {"node": centre})
    with profile(profile_memory=True) as profiler:
        ((_, nodes, found),) = exact.run(lambda share: None)
    sizes = [event.nbytes() for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert 10**5 < max(sizes) < memory / 4 < 10**6 * 8 * 4  # Its neighbours' states alone take 32 MB.
    others = torch.from_numpy(np.delete(np.arange(len(x)), centre))
    with torch.no_grad():
        whole = Graph.from_edges(others, torch.full_like(others, centre[0]), len(x))
        expected = model.double().embed(whole, torch.from_numpy(x).double())[nodes]
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-4)


def by_explicit_matrix(self, link, values):
    """Each head's n-by-n matrix, from the kernel that its paper states."""
    q, k, unit = self.query(link.dst).transpose(0, 1), self.key(link.dst).transpose(0, 1), torch.nn.functional.normalize

    def positive(x):
        x = x / self.feature_map.temperature**0.5 / x.shape[-1] ** 0.25
        return (x @ self.projection.T - x.square().sum(-1, keepdim=True) / 2).exp()

    maps = {
        "elu": lambda x: torch.nn.functional.elu(x) + 1,
        "sigmoid": torch.sigmoid,
        "relu": lambda x: (x @ self.projection.T).relu() + 1e-3,
        "positive": positive,
        "gumbel": positive,
    }
    (name,) = (name for name, cls in FEATURE_MAPS.classes.items() if type(self.feature_map) is cls)
    features = maps.get(name, lambda x: unit(x.masked_fill(x == 0, 1e-6), dim=-1))
    kernel, count = features(q) @ features(k).mT, q.shape[1]
    kernel = {"difformer": 1 + kernel, "sgformer": torch.eye(count) + kernel / count}.get(name, kernel)
    return (kernel / kernel.sum(-1, keepdim=True) @ values.transpose(0, 1)).transpose(0, 1)


@pytest.mark.parametrize("name", [name for name, entry in ZOO.items() if "kernelized" in str(entry.layer)])
def test_attention_is_over_all_pairs_in_one_all_reduce_a_layer(tmp_path, trained, monkeypatch, name):
    (given, store), reductions = stored(tmp_path, name), []
    embed, combined = trained(store, f"model.name={name}"), GlobalReduction.combined
    with monkeypatch.context() as patch:
        patch.setattr(GlobalReduction, "combined", lambda *args: reductions.append(1) or combined(*args))
        found = embeddings(embed("infer.memory=100kB"))["embedding"].to_pylist()
    monkeypatch.setattr(Kernelized, "propagate", by_explicit_matrix)
    model = Model(ModelConfig(name=name, hidden=8, heads=2), 5, 3).eval()
    model.load_state_dict(jobs.weights(tmp_path / "run"))
    np.testing.assert_allclose(found, model.double().embed(given.graph(), given.x).detach(), atol=1e-4)
    assert len(reductions) == sum(layer.global_support for layer in model.layers)


FAMILIES = ["pna", "gatv2", "chebnet", "performer", "hgt", "h2gcn"]


@pytest.mark.slow
def test_any_ranks_hosts_parts_and_budget_give_the_same(tmp_path, trained):
    listed, references = [], {}
    (tmp_path / "some.csv").write_text("id\n3\n17\n")
    for name in FAMILIES:
        store, typed = stored(tmp_path / name, name)[1], name == "hgt"
        embed = trained(store, f"model.name={name}", f"{name}/run")
        references[name] = embed(), ("a", "b") if typed else ("node",)
        for parts in (1, 8):
            other = build(
                tmp_path / name / str(parts),
                parts,
                dir=str(tmp_path / name / "tables"),
                directed=True,
                reverse=not typed,
            )
            assert_same(embed(f"store={other}", f"infer.output={other}-out", "infer.memory=50kB"), *references[name])
        listed.append([f"store={other}", f"run={tmp_path / name / 'run'}", "device=cpu", "infer.memory=300kB"])
    for cluster, hosts in (("3 ranks", [3]), ("2 hosts", [1, 1])):
        wanted = {"all": [], "some": [f"infer.nodes={tmp_path / 'some.csv'}"]}
        outputs = [
            [*own, f"infer.output={tmp_path / name / cluster / key}", *more]
            for name, own in zip(FAMILIES, listed, strict=True)
            for key, more in wanted.items()
        ]
        jobs.finish(
            *jobs.start_hosts(
                *((count, ["-m", "tests.launch.many_jobs", json.dumps(outputs), "no-train"]) for count in hosts)
            )
        )
        for name, (reference, kinds) in references.items():
            assert_same(tmp_path / name / cluster / "all", reference, kinds)
            some, every = (
                embeddings(tmp_path / name / cluster / "some"),
                pq.read_table(f"{reference}/{kinds[0]}").sort_by("id"),
            )
            np.testing.assert_allclose(
                some["embedding"].to_pylist(), every["embedding"].take([3, 17]).to_pylist(), atol=1e-4
            )


@pytest.mark.exhaustive
def test_a_host_fetches_each_remote_row_once_a_pass(store, tmp_path, trained):
    trained(store, "model.hidden=32")
    command = ["launch/infer.py", f"run={tmp_path / 'run'}", "infer.memory=200kB", "format=json"]
    found = json.loads(jobs.finish(*jobs.start_hosts((2, command), (1, command)))[0].stdout)
    src, dst = matrix(store)
    first = [nodes < Stored(store).manifest["node_types"][0]["bounds"][2] for nodes in (src, dst)]
    remote = len(np.unique(src[first[0] != first[1]]))
    rows = remote * 4 * (12 + 32)
    assert rows < found["exchanged_bytes"] < 1.25 * rows and (first[0] != first[1]).sum() > 2 * remote


def test_ids_z_a_m_come_once_each_for_any_number_of_parts(tmp_path, trained):
    nodes = {"id": list("zam"), "feat": [[1], [2], [3]], "label": [0, 1, 0], "split": ["train"] * 3}
    write(tmp_path / "tables", nodes=nodes, edges={"src": list("za"), "dst": list("am")})
    embed = trained(build(tmp_path, 1), "model.name=gcn")
    reference = embed()
    for parts in (2, 3, 8):
        other = build(tmp_path / str(parts), parts, dir=str(tmp_path / "tables"))
        assert_same(output := embed(f"store={other}", f"infer.output={other}-out"), reference)
        assert embeddings(output)["id"].to_pylist() == list("amz")


@pytest.mark.parametrize(
    ("store", "arguments", "listed"),
    [
        ("plain", "model.name=gcn model.jumping=concat model.scaling=minmax", ["n5", "n300"]),
        ("plain", "model.name=tagcn model.layers=1", ["n9"]),
        ("plain", "model.name=sgformer", ["n5", "n300"]),
        ("typed", "model.name=rgcn", [200, 4]),
        ("graphs", "model.name=gps task.name=graph_classification", [400, 0, 1]),
    ],
)
def test_a_list_of_nodes_gets_the_rows_that_a_whole_pass_gives(stores, tmp_path, trained, store, arguments, listed):
    embed = trained(stores(store), arguments)
    (tmp_path / "nodes.csv").write_text("\n".join(map(str, ["id", *listed, listed[0]])))
    some = embeddings(embed(f"infer.nodes={tmp_path / 'nodes.csv'}")).to_pydict()
    every = pq.read_table(f"{embed()}/{'user' if store == 'typed' else 'node'}").to_pydict()
    assert some["id"] == sorted(listed) and some.keys() == every.keys()
    np.testing.assert_allclose(
        some["embedding"], [every["embedding"][every["id"].index(i)] for i in some["id"]], atol=1e-5
    )


def test_a_few_nodes_cost_their_receptive_field_alone(tmp_path, ranks):
    write(
        tmp_path / "tables",
        nodes={"id": range(5000), "feat": np.ones(5000)},
        edges={"src": range(4999), "dst": range(1, 5000)},
    )
    graph, model, rows = ShardedGraph(str(build(tmp_path, 1)), ranks), Model(ModelConfig(layers=3), 1, 2), []
    for layer in model.layers:
        layer.register_forward_hook(lambda _, given, result: rows.append(len(result["node"])))
    middle = np.array([Stored(tmp_path / "store").nodes()["id"].index(2500)])
    list(
        LayerwisePass(model, graph, stored_features(graph), 10**9, torch.device("cpu"), {"node": middle}).run(
            lambda share: None
        )
    )
    assert rows == [5, 3, 1]


@pytest.mark.slow
def test_pairs_are_scored_in_their_order_on_any_hosts(stores, tmp_path, trained):
    embed = trained(stores("typed"), "model.name=rgcn task.name=link_prediction task.relations=[knows,rare]")
    pairs = [(5, "knows", 9), (7, "rare", 1), (200, "user__knows__user", 5), (5, "knows", 9)]
    (tmp_path / "pairs.csv").write_text(
        "Source;Relation;Target\r\n" + "".join("{};{};{}\r\n".format(*pair) for pair in pairs)
    )
    whole, vectors = embed(), head(tmp_path / "run")["decoder.vectors"][:, 0].numpy()
    h = {
        kind: np.array(pq.read_table(f"{whole}/{kind}").sort_by("id")["embedding"].to_pylist())
        for kind in ("item", "user")
    }
    expected = [
        (h[k][u] * h[k][v]) @ vectors[int(k == "user")]
        for u, name, v in pairs
        for k in ["item" if name == "rare" else "user"]
    ]
    command = ["launch/infer.py", f"run={tmp_path / 'run'}", f"infer.pairs={tmp_path / 'pairs.csv'}"]
    jobs.finish(*jobs.start_hosts(*[(1, [*command, f"infer.output={tmp_path / 'hosts'}"])] * 2))
    for output in (embed(command[-1]), tmp_path / "hosts"):
        found = pq.read_table(f"{output}/pairs").to_pydict()
        assert list(zip(found["src"], found["relation"], found["dst"], strict=True)) == pairs
        assert found["score"] == pytest.approx(expected, abs=1e-5)
    assert pq.read_table(f"{whole}/user").num_rows == 240


def test_an_edge_tasks_table_gets_the_predictions_that_were_scored(tmp_path, trained):
    edges = edge_tables(
        tmp_path, feat=lambda x, u, v: x[u, 1] - 2, label=lambda x, u, v: np.where(x[u, 1] > 0, "yes", "no")
    )
    embed = trained(build(tmp_path, 3), "train.max_steps=8")
    found = pq.read_table(f"{embed(f'infer.pairs={tmp_path}/tables/edges.parquet')}/pairs").to_pydict()
    chances = np.array(found["probabilities"])[np.arange(len(found["src"])), (edges["label"] == "yes") * 1]
    expected = {"accuracy": np.array(found["prediction"]) == edges["label"], "loss": -np.log(chances)}
    expected = {name: values[edges["split"] == "test"].mean() for name, values in expected.items()}
    assert jobs.metrics(tmp_path / "run")["test"] == pytest.approx(expected, abs=1e-5)
    (tmp_path / "bare.csv").write_text("src,dst\n1,2\n")
    with pytest.raises(JobError, match="must have the features that the run's edges had"):
        embed(f"infer.pairs={tmp_path / 'bare.csv'}")


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("nodes", "id\n1\n0240\nx\n", "2 ids that are not among the store's 'user' nodes: '0240', 'x'"),
        ("nodes", "id\n", "takes 1 to 100,000,000 rows"),
        ("nodes", "name\nalice\nbob\n", "infer.nodes.header"),
        ("pairs", "src,dst\n1,2\n", "set infer.pairs.src_type"),
    ],
)
def test_a_bad_request_is_explained_and_writes_nothing(stores, tmp_path, trained, key, text, message):
    embed = trained(stores("typed"), "model.name=rgcn")
    (tmp_path / "given.csv").write_text(text)
    with pytest.raises(JobError, match=message):
        embed(f"infer.{key}={tmp_path / 'given.csv'}", f"infer.output={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_a_store_of_another_schema_is_refused_by_name(stores, tmp_path, trained):
    embed = trained(stores("typed"), "model.name=rgcn")
    shutil.copytree(stores("typed").parent / "tables", tmp_path / "tables")
    (tmp_path / "tables" / "edges_item__rare__item.parquet").unlink()
    for store, message in (
        (build(tmp_path), "trained on item__rare__item"),
        (stores("plain"), "user.* but .* has node"),
    ):
        with pytest.raises(JobError, match=message):
            embed(f"store={store}")


@pytest.mark.slow
def test_finished_shards_survive_a_kill_and_the_same_command_goes_on(tmp_path, tables, trained):
    embed, output = trained(build(tmp_path, 16, dir=str(tables)), "model.name=gat"), tmp_path / "out"
    command = [f"run={tmp_path / 'run'}", f"infer.output={output}", "infer.memory=20kB"]
    with running(jobs.start([*jobs.UGNN, "infer", *command])) as (job,):
        wait_for(lambda: len(list(output.glob(".staging/node/*.done.tmp"))) >= 3, job)
        job.kill()
        job.wait()
    assert not (output / "_manifest.json").exists() and not list(output.glob("**/*.parquet"))
    finished = [note.name.removesuffix(".done.tmp") for note in output.glob(".staging/node/*.done.tmp")]
    stamps = [(output / ".staging" / "node" / f"{name}.tmp").stat().st_mtime_ns for name in finished]
    assert f"{len(finished)} shards are finished" in jobs.torchrun(2, "launch/infer.py", *command[:2]).stderr
    assert len(finished) < 16 and [(output / "node" / name).stat().st_mtime_ns for name in finished] == stamps
    assert sorted(os.listdir(output)) == ["_manifest.json", "node"]
    assert sum(file["rows"] for file in jobs.manifest(output)["files"].values()) == 1500
    assert_same(output, embed())


@pytest.mark.slow
def test_an_output_on_s3(s3, store, tmp_path, trained):
    reference = trained(store)()
    for more in ([], ["overwrite=true", "infer.probabilities=false"]):
        jobs.torchrun(2, "launch/infer.py", f"run={tmp_path / 'run'}", "infer.output=s3://graphs/out", *more)
    keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket="graphs")["Contents"]]
    for key in keys:
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        s3.download_file("graphs", key, str(tmp_path / key))
    assert sorted(keys) == ["out/_manifest.json", *(f"out/{name}" for name in jobs.manifest(tmp_path / "out")["files"])]
    assert embeddings(tmp_path / "out").column_names == ["id", "embedding", "prediction"]
    assert_same(tmp_path / "out", reference)
