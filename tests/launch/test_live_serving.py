"""New nodes and recommendations over HTTP, from `ugnn serve` as a real process on loopback."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from launch.api import Job
from tests import jobs
from tests.launch.live import Case, draw_edges, draw_nodes, draw_ring, open_service

pytestmark = pytest.mark.slow

LIMITS = ["serve.max_nodes=5", "serve.max_edges=20", "serve.poll=0.05"]
NODE = {"id": 500, "feat": [1, 0, -1, 0.5]}
EDGE = {"src": 500, "dst": 3, "weight": 1.5}


@pytest.fixture(scope="module")
def case(tmp_path_factory, ranks):
    """One run with two tasks, of which the classes are served unless a test says otherwise."""
    rng = np.random.default_rng(0)
    edges = draw_edges(rng, draw_ring(rng, 100, 400), weight=lambda rng: rng.uniform(1, 2))
    stored = {"nodes": draw_nodes(rng, range(100)), "edges": edges}
    case = Case(tmp_path_factory.mktemp("live"), ranks, stored, {"nodes": [NODE], "edges": [EDGE]})
    tasks = {"classes": {"name": "node_classification"}, "links": {"name": "link_prediction"}}
    job = Job(store=str(case.store), run=str(case.run), device="cpu", tasks=tasks, train={"max_steps": 2}, ranks=ranks)
    job.train()
    job.infer()
    return case


def serving(cache, *arguments):
    return jobs.serving([*jobs.UGNN, "serve", *LIMITS, *arguments], XDG_CACHE_HOME=str(cache))


@pytest.fixture(scope="module")
def client(case, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("cache"), f"run={case.run}") as client:
        yield client


def test_a_new_node_gets_the_answers_of_a_rebuilt_store(case, client):
    expected = pq.read_table(case.rebuild("infer.task=classes") / "node", filters=[("id", "in", [3, 500])]).sort_by(
        "id"
    )
    body = {"ids": [3, "500", "nobody"]} | case.additions
    for path, column in (("/embeddings", "embedding"), ("/predictions", "probabilities")):
        found = client.post(path, json=body).raise_for_status().json()
        assert found[column].pop() is None and found["unknown"] == ["nobody"]
        np.testing.assert_allclose(found[column], expected[column].to_pylist(), atol=1e-4)
    assert found["classes"] == [0, 1, 2] and found["prediction"][:2] == expected["prediction"].to_pylist()
    stream = client.post(path, json=body, headers={"Accept": "application/vnd.apache.arrow.stream"}).content
    assert pa.ipc.open_stream(stream).read_all()["prediction"].to_pylist() == found["prediction"]
    assert client.post("/embeddings", json={"ids": [500]}).json()["unknown"] == [500]
    assert client.post("/predictions", json=body | {"ids": []}).json()["prediction"] == []


def test_requests_at_once_do_not_see_each_other(client):
    def ask(dst):
        body = {"ids": [500, 3], "nodes": [NODE], "edges": [EDGE | {"dst": dst}]}
        return json.dumps(client.post("/embeddings", json=body).json()["embedding"])

    alone = list(map(ask, range(4)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, list(range(4)) * 5)) == alone * 5 and len(set(alone)) == 4


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"nodes": [NODE | {"feat": [1]}]}, 422, "column 'feat': node '500' has [1]"),
        ({"nodes": [NODE | {"colour": "red"}]}, 422, "no column 'colour'"),
        ({"nodes": [NODE, NODE]}, 422, "'500' is given more than once"),
        ({"nodes": [{"feat": [1]}]}, 422, "body.nodes.0.id"),
        ({"edges": [EDGE | {"dst": "x"}]}, 422, "'x' is neither in the store nor in `nodes`"),
        ({"edges": [EDGE | {"relation": "likes"}]}, 422, "'likes' does not name one relation"),
        ({"edges": [{"src": 500, "dst": 3}]}, 422, "column 'weight': the edge from '500' to '3' has no value"),
        ({"nodes": [NODE] * 6}, 413, "5 nodes (serve.max_nodes)"),
        ({"edges": [EDGE] * 21}, 413, "20 edges (serve.max_edges)"),
        ({"edges": [EDGE] * 50_000}, 413, "20 edges (serve.max_edges)"),
    ],
)
def test_a_bad_request_is_told_why(client, change, status, message):
    response = client.post("/embeddings", json={"ids": [500], "nodes": [NODE], "edges": [EDGE]} | change)
    assert response.status_code == status and message in response.json()["detail"]


def test_a_run_without_links_recommends_nothing(client):
    response = client.post("/recommend", json={"ids": [1]})
    assert response.status_code == 422 and "needs a run that predicts links" in response.json()["detail"]


def test_what_keeps_the_model_from_loading_is_named(case, tmp_path, monkeypatch, stores, fit, ranks):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    output = case.run / "embeddings" / "classes"
    assert "serve.live=false" in open_service(output, "serve.live=false")
    moved = case.store.rename(tmp_path / "store")
    try:
        assert "pass it to `ugnn serve` as `store`" in open_service(output)
        assert not isinstance(open_service(output, f"store={moved}"), str)
    finally:
        moved.rename(case.store)
    assert "earlier release" in open_service(jobs.ROOT / "tests" / "released" / "format-2" / "embeddings")
    run = fit(stores("graphs"), "task.name=graph_classification train.max_steps=1")
    Job(f"run={run}", "device=cpu", ranks=ranks).infer()
    assert "runs on whole graphs" in open_service(run / "embeddings")


def test_the_model_is_swapped_with_its_output(case, tmp_path, ranks, fit):
    def ask_after(version):
        deadline = time.monotonic() + jobs.TIMEOUT
        while client.get("/health").json()["version"] == version:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return client.post("/recommend", json={"ids": [500]} | case.additions)

    output = shutil.copytree(jobs.ROOT / "tests" / "released" / "format-2" / "embeddings", tmp_path / "out")
    with serving(tmp_path, f"infer.output={output}") as client:
        refusal = ask_after(None)
        assert refusal.status_code == 422 and "ugnn infer overwrite=true" in refusal.json()["detail"]
        answers = [client.post("/embeddings", json={"ids": [1]}).raise_for_status().json()]
        for seed in range(2):
            run = fit(case.store, f"task.name=link_prediction train.max_steps=2 seed={seed}", str(seed))
            Job(f"run={run}", f"infer.output={output}", "overwrite=true", "device=cpu", ranks=ranks).infer()
            answers.append(ask_after(answers[-1]["version"]).raise_for_status().json())
    assert answers[1]["scores"] != answers[2]["scores"]
    assert len(answers[2]["neighbors"][0]) == 10 and not {3, 500} & set(answers[2]["neighbors"][0])


def test_schemathesis_finds_no_server_error(case, tmp_path):
    """Drawn bodies seldom name a stored node or a column, so half of them are mended that far, and reach the model."""
    import schemathesis
    from hypothesis import HealthCheck, given, settings
    from hypothesis import strategies as st

    def mend(body, amount):
        rows = {key: body[key] if isinstance(body.get(key), list) else [] for key in ("nodes", "edges")}
        values = [value for key in rows for row in rows[key] if isinstance(row, dict) for value in row.values()]
        odd = values[amount % len(values)] if values else amount
        node, edge = [(NODE, EDGE), (NODE | {"feat": odd}, EDGE), (NODE, EDGE | {"weight": odd})][amount % 3]
        return {"ids": [*body["ids"], 500, 3], "nodes": [node], "edges": [edge]}

    statuses = set()
    with serving(tmp_path, f"run={case.run}", "infer.task=links") as client:
        schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
        for operation in (result.ok() for result in schema.get_all_operations()):
            modes = (
                list(schemathesis.GenerationMode)
                if operation.method == "post"
                else [schemathesis.GenerationMode.POSITIVE]
            )

            @settings(
                max_examples=25, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck)
            )
            @given(
                st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes), st.none() | st.integers(0, 99)
            )
            def send(request, amount):
                if amount is not None and isinstance(request.body, dict) and isinstance(request.body.get("ids"), list):
                    request.body = mend(request.body, amount)
                response = request.call(base_url=str(client.base_url), proxies={"no_proxy": "*", "http": ""})
                request.validate_response(response, checks=[schemathesis.checks.not_a_server_error])
                statuses.add((request.path, response.status_code))

            send()
    assert {(path, status) for path in ("/embeddings", "/recommend") for status in (200, 422)} <= statuses
