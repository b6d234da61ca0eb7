"""`ugnn serve`, as a real process on loopback."""

import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prometheus_client.parser import text_string_to_metric_families

from launch.api import Job
from launch.serving import shelf
from partition.location import Location
from tests import jobs

ARROW = {"Accept": "application/vnd.apache.arrow.stream"}


def serving(cache, *arguments, **env):
    return jobs.serving([*jobs.UGNN, "serve", *arguments], XDG_CACHE_HOME=str(cache), **env)


def embedded(store, run, ranks, *arguments):
    job = Job(
        f"store={store}", f"run={run}", "device=cpu", "model.hidden=16", "train.epochs=5", *arguments, ranks=ranks
    )
    job.train()
    job.infer()
    return run


def by_id(folder, column="embedding"):
    table = pq.read_table(folder).to_pydict()
    return dict(zip(table["id"], table[column], strict=True))


@pytest.fixture(scope="module")
def run(stores, ranks, tmp_path_factory):
    return embedded(stores("plain"), tmp_path_factory.mktemp("served") / "run", ranks)


@pytest.fixture(scope="module")
def client(run, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("cache"), f"run={run}", "serve.max_ids=700", "serve.max_body=50kB") as client:
        yield client


def test_lookups_as_json_and_arrow_with_unknown_ids_one_by_one(client, run):
    ids, output = ["n7", "nobody", "n0", 7, "n7", "'; --"], run / "embeddings" / "node"
    for path, columns in (("/embeddings", ["embedding"]), ("/predictions", ["prediction", "probabilities"])):
        found = client.post(path, json={"ids": ids}).json()
        table = pa.ipc.open_stream(client.post(path, json={"ids": ids}, headers=ARROW).content).read_all()
        assert (found["id"], found["unknown"]) == (ids, ["nobody", 7, "'; --"])
        assert table["known"].to_pylist() == [True, False, True, False, True, False]
        assert table.schema.metadata[b"version"].decode() == found["version"] == client.get("/health").json()["version"]
        for column in columns:
            assert found[column] == table[column].to_pylist() == list(map(by_id(output, column).get, ids))
    assert found["classes"] == [0, 1, 2] and client.base_url.host == "127.0.0.1"
    for accept in ({}, ARROW):
        assert client.post("/embeddings", json={"ids": []}, headers=accept).is_success
        assert client.post("/neighbors", json={"ids": ["nobody"]}, headers=accept).is_success


def test_neighbours_are_those_of_an_exact_search(client, run):
    rows = by_id(run / "embeddings" / "node")
    ids, vectors = np.array(list(rows)), np.array(list(rows.values()))
    cosines = (unit := vectors / np.linalg.norm(vectors, axis=1, keepdims=True)) @ unit.T
    exact = np.argsort(-cosines + 9 * np.eye(len(ids)))[:, :10]
    found = client.post("/neighbors", json={"ids": [*ids, "nobody"]}).json()
    assert found["neighbors"].pop() is None and found["unknown"] == ["nobody"]
    assert np.mean([np.isin(ours, theirs) for ours, theirs in zip(found["neighbors"], ids[exact], strict=True)]) >= 0.95
    assert found["scores"][0] == pytest.approx(cosines[0, exact[0]], abs=1e-4)
    by_vector = client.post("/neighbors", json={"vectors": [rows["n5"]], "k": 1}).json()
    assert by_vector["neighbors"] == [["n5"]]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/embeddings", {"ids": list(range(701))}, 413, "at most 700 ids"),
        ("/embeddings", {"ids": ["x" * 60_000]}, 413, "at most 50,000 bytes"),
        ("/neighbors", {"ids": [1] * 200, "k": 1000}, 413, "100,000 neighbours"),
        ("/embeddings", {"ids": [1.5]}, 422, "body.ids.0"),
        ("/embeddings", {"id": [1]}, 422, "body.ids: Field required"),
        ("/embeddings", {"ids": [1], "type": "paper"}, 422, "has embeddings: node"),
        ("/neighbors", {"vectors": [[1, 2]]}, 422, "16 numbers"),
        ("/neighbors", {}, 422, "either `ids` or `vectors`"),
    ],
)
def test_a_bad_request_is_told_why(client, path, body, status, message):
    response = client.post(path, json=body)
    assert response.status_code == status and message in response.json()["detail"]


def test_a_large_body_is_refused_unread_and_a_strange_host_always(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), jobs.TIMEOUT) as raw:
        raw.sendall(b"POST /embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000000\r\n\r\n")
        assert raw.recv(100).startswith(b"HTTP/1.1 413")
    as_json = {"Content-Type": "application/json"}
    assert client.post("/embeddings", content=iter([b" " * 30_000] * 2), headers=as_json).status_code == 413
    assert client.post("/neighbors", content=b'{"vectors": [[NaN]]}', headers=as_json).status_code == 422
    assert client.post("/embeddings", content=b'{"ids": ["\\ud800"]}', headers=as_json).status_code == 422
    assert client.post("/embeddings", json={"ids": []}, headers={"Host": "pages.invalid"}).status_code == 403


def test_openapi_and_metrics(client):
    def count():
        samples = (s for family in text_string_to_metric_families(client.get("/metrics").text) for s in family.samples)
        wanted = ("ugnn_requests_total", {"path": "/predictions", "status": "200"})
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == wanted)

    before = count()
    client.post("/predictions", json={"ids": ["n1"]})
    assert count() == before + 1
    assert {"/embeddings", "/predictions", "/neighbors", "/health"} <= client.get("/openapi.json").json()[
        "paths"
    ].keys()


def test_a_token_and_several_types(stores, ranks, tmp_path):
    run = embedded(stores("typed"), tmp_path / "run", ranks, "model.name=rgcn")
    with serving(tmp_path, f"run={run}", "serve.metric=euclidean", UGNN_TOKEN="open sesame") as client:
        assert client.get("/health").is_success
        for given in ({}, {"Authorization": "Bearer open"}):
            assert client.post("/embeddings", json={"ids": [1]}, headers=given).status_code == 401
            assert client.get("/metrics", headers=given).status_code == 401
        client.headers["Authorization"] = "Bearer open sesame"
        assert "item, user" in client.post("/embeddings", json={"ids": [1]}).json()["detail"]
        assert client.post("/predictions", json={"ids": ["1", "01"]}).json()["unknown"] == ["01"]
        found = client.post("/neighbors", json={"ids": [3], "type": "user", "among": "item", "k": 1}).json()
    user, items = by_id(run / "embeddings" / "user")[3], by_id(run / "embeddings" / "item")
    distance, item = min((np.linalg.norm(np.subtract(row, user)), item) for item, row in items.items())
    assert found["neighbors"] == [[item]] and found["scores"][0] == pytest.approx([distance], abs=1e-4)


def test_what_cannot_be_served_is_one_message(run, tmp_path):
    # An address for documentation, which no machine has, so that nothing can listen even if the check fails.
    for argument, message in (("serve.host=192.0.2.1", "set UGNN_TOKEN"), (f"run={tmp_path}", "no finished output")):
        error = jobs.ugnn(
            "serve", f"run={run}", "serve.port=0", argument, ok=False, UGNN_TOKEN="", XDG_CACHE_HOME=str(tmp_path)
        ).stderr
        assert message in error and len(error.splitlines()) == 1


def test_under_load_a_swap_drops_no_request_and_mixes_no_versions(stores, run, ranks, tmp_path):
    output, ids, done = (
        shutil.copytree(run / "embeddings", tmp_path / "out"),
        [f"n{i}" for i in range(0, 600, 20)],
        threading.Event(),
    )
    newer = embedded(stores("plain"), tmp_path / "newer", ranks, "seed=1")
    expected = [list(map(by_id(own / "embeddings" / "node").get, ids)) for own in (run, newer)]

    def until(condition):
        deadline = time.monotonic() + jobs.TIMEOUT
        while not condition(client.get("/health").json()):
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def ask(_):
        answers = []
        while len(answers) < 20_000:
            last = done.is_set()
            answers.append(client.post("/embeddings", json={"ids": ids}).raise_for_status().json())
            if last:
                break
            time.sleep(0.005)
        return [(answer["version"], expected.index(answer["embedding"])) for answer in answers]

    with (
        serving(tmp_path / "cache", f"infer.output={output}", "serve.poll=0.05") as client,
        ThreadPoolExecutor(3) as pool,
    ):
        old, asking = client.get("/health").json()["version"], pool.map(ask, range(3))
        try:
            manifest = (output / "_manifest.json").read_text()
            (output / "_manifest.json").write_text(manifest.replace("00000-", "absent-"))
            until(lambda health: health == {"status": "stale", "version": old})
            (output / "_manifest.json").write_text(manifest)
            Job(
                f"store={stores('plain')}", f"run={newer}", f"infer.output={output}", "overwrite=true", ranks=ranks
            ).infer()
            until(lambda health: health["version"] != old)
        finally:
            done.set()
        seen, new = list(asking), client.get("/health").json()["version"]
    assert all(set(own) == {(old, 0), (new, 1)} and own == sorted(own, key=lambda found: found[1]) for own in seen)
    assert len(list((tmp_path / "cache").glob("ugnn/serving/*/*"))) == 1


def test_ids_that_share_a_key_are_told_apart(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "_keys", lambda ids: np.array([len(str(name)) for name in ids], np.uint64))
    files = {Location.of(file): pq.read_metadata(file).num_rows for file in (run / "embeddings" / "node").iterdir()}
    shelf.stock(tmp_path / "shelf", files, None)
    rows = (stocked := shelf.Shelf(tmp_path / "shelf", None)).find(["n599", "n3", "x599", "n42", "longer"])
    assert stocked.take("id", rows[rows >= 0]).to_pylist() == ["n599", "n3", "n42"] and rows[2] == rows[4] == -1
