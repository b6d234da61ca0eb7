"""`ugnn serve`, as a real process on loopback."""

import json
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prometheus_client.parser import text_string_to_metric_families

from launch.api import Job
from launch.serving import node_table
from launch.serving.versions import Versions
from partition.errors import DataError
from partition.files.location import Location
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
    position = {name: index for index, name in enumerate(ids)}
    of_found = np.take_along_axis(cosines, np.vectorize(position.get)(found["neighbors"]), 1)
    np.testing.assert_allclose(found["scores"][:-1], of_found, atol=1e-4)
    assert (np.diff(found["scores"][:-1]) <= 0).all()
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
    monkeypatch.setattr(node_table, "_hash_ids", lambda ids: np.array([len(str(name)) for name in ids], np.uint64))
    files = {Location.of(file): pq.read_metadata(file).num_rows for file in (run / "embeddings" / "node").iterdir()}
    node_table.unpack_node_table(tmp_path / "table", files, None)
    rows = (table := node_table.NodeTable(tmp_path / "table", None)).find_rows(["n599", "n3", "x599", "n42", "longer"])
    assert table.take("id", rows[rows >= 0]).to_pylist() == ["n599", "n3", "n42"] and rows[2] == rows[4] == -1


@contextmanager
def server_process(cache, *arguments):
    """The process of `ugnn serve`, and a client of it."""
    process = jobs.start([*jobs.UGNN, "serve", *arguments, "serve.port=0"], XDG_CACHE_HOME=str(cache))
    with jobs.running(process):
        while not (url := re.search(r"http://\S+", line := process.stderr.readline())):
            assert line and "error" not in line, line
        with httpx.Client(base_url=url[0], trust_env=False, timeout=jobs.TIMEOUT) as client:
            yield process, client


def repeated(item, count):
    return b",".join([item] * count)


BAD_BODIES = [
    b'{"ids": [%s]}' % repeated(b"1.5", 400_000),
    b'{"ids": [%s]}' % repeated(b"1", 1_900_000),
    b'{"ids": [%s]}' % repeated(b"[]", 1_300_000),
    b'{"ids": [%s]}' % repeated(b'"\\\\"', 700_000),
    b'{"ids": [%s]}' % (b"9" * 3_000_000),
    b'{"ids": %s%s}' % (b"[" * 5000, b"]" * 5000),
    b"[" * 3_900_000,
    b"{%s}" % b",".join(b'"%d":0' % key for key in range(300_000)),
    b'{"ids": [1], "%s": 0}' % (b"k" * 3_000_000),
    b'{"vectors": [[%s]]}' % repeated(b"0", 1_900_000),
    b'{"vectors": [[%s]]}' % repeated(b"null", 700_000),
    b'{"vectors": [%s]}' % repeated(b"[%s]" % repeated(b"null", 70), 10_000),
    b'{"vectors": [[%s]]}' % (b"9" * 1000),
    b"\xff" * 100,
]


def test_a_huge_bad_request_is_refused_cheaply(run, tmp_path):
    """The cost is the server's own CPU time, which does not depend on what else the machine is doing."""
    with server_process(tmp_path, f"run={run}") as (process, client):
        server, as_json = psutil.Process(process.pid), {"Content-Type": "application/json"}
        awkward = ['[{,"\\' * 3] * 10_000
        assert client.post("/embeddings", json={"ids": awkward}).json()["unknown"] == awkward
        memory = server.memory_info().rss
        for body in BAD_BODIES:
            for path in ("/embeddings", "/neighbors"):
                before = sum(server.cpu_times()[:2])
                response = client.post(path, content=body, headers=as_json)
                assert response.status_code in (413, 422) and len(response.content) < 500, body[:30]
                assert sum(server.cpu_times()[:2]) - before < 1, body[:30]
                assert server.memory_info().rss - memory < 300e6, body[:30]
        assert client.get("/health").is_success


def stall(client):
    """Connections that stop before the headers, in them, in the body, and without reading the answers."""
    head = b"POST /embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    body = json.dumps({"ids": ["n1"] * 10_000}).encode()
    whole = head + b"Content-Length: %d\r\n\r\n" % len(body) + body
    connections = []
    for content in (b"", head, whole[:-9], whole * 3):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((client.base_url.host, client.base_url.port))
        connection.sendall(content)
        connections.append(connection)
    assert client.get("/health", headers={"Connection": "close"}).is_success
    return connections


def test_stalled_clients_are_dropped(run, tmp_path):
    with server_process(tmp_path, f"run={run}", "serve.timeout=1") as (process, client):
        connections, server = stall(client), psutil.Process(process.pid)

        def only_listens_on_loopback():
            time.sleep(0.1)
            return {(own.status, own.laddr.ip) for own in server.net_connections()} == {("LISTEN", "127.0.0.1")}

        jobs.wait_for(only_listens_on_loopback, process, seconds=60)
        assert client.post("/embeddings", json={"ids": ["n1"]}).is_success
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=60)[1]
    for connection in connections:
        connection.close()


def test_stalled_clients_do_not_hold_up_a_shutdown(run, tmp_path):
    with server_process(tmp_path, f"run={run}", "serve.timeout=1000") as (process, client):
        connections = stall(client)
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=60)[1]
    for connection in connections:
        connection.close()


def test_neighbours_after_a_dot_decoder_are_by_dot_product(stores, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run = embedded(stores("plain"), tmp_path / "run", ranks, "task.name=link_prediction")
    moved = shutil.copytree(run / "embeddings", tmp_path / "moved")
    nodes = Versions(Location.of(moved), "auto").current.tables["node"]
    vectors = np.array(list(by_id(moved / "node").values()), np.float32)
    products, found = vectors @ vectors.T, nodes.find_nearest(vectors, 10)
    exact = np.argsort(-products)[:, :10]
    assert np.mean([np.isin(rows, best) for (rows, _), best in zip(found, exact, strict=True)]) >= 0.95
    assert found[0][1] == pytest.approx(products[0, found[0][0]], abs=1e-4)


def test_a_released_run_is_served_by_its_decoder_and_not_by_its_saved_metric(tmp_path):
    old = shutil.copytree(jobs.ROOT / "tests" / "released" / "format-2", tmp_path / "old")
    rows = by_id(shutil.move(old / "embeddings", old / "run" / "embeddings") / "node")
    with serving(tmp_path, f"run={old / 'run'}") as client:
        found = client.post("/neighbors", json={"vectors": [vector := next(iter(rows.values()))], "k": 1}).json()
    assert found["metric"] == "dot"
    assert found["scores"][0] == pytest.approx([max(np.array(list(rows.values())) @ vector)], abs=1e-5)


def test_an_id_with_several_times_is_served_as_of_the_latest(tmp_path):
    embedding = pa.array([[1, 0], [0, 1], [1, 1], [2, 1], [3, 0]], pa.list_(pa.float32(), 2))
    times = pa.array([5, 9, 1, 7, 2], pa.timestamp("us"))
    pq.write_table(pa.table({"id": [7, 7, 8, 7, 8], "time": times, "embedding": embedding}), tmp_path / "rows")
    node_table.unpack_node_table(tmp_path / "table", {Location.of(tmp_path / "rows"): 5}, "dot")
    table = node_table.NodeTable(tmp_path / "table", "dot")
    assert table.find_rows([7, 8, 9]).tolist() == [1, 4, -1]
    assert table.find_nearest(np.array([[1, 0]], np.float32), 10)[0][0].tolist() == [4, 1]


def test_a_damaged_output_is_refused_and_a_damaged_cache_is_rebuilt(run, tmp_path, monkeypatch):
    def damage(file):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)

    def load():
        return np.array(Versions(Location.of(output), None).current.tables["node"].matrices["embedding"])

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    output = shutil.copytree(run / "embeddings", tmp_path / "out")
    expected = load()
    damage(next((tmp_path / "cache").rglob("embedding")))
    assert np.array_equal(load(), expected)
    shutil.rmtree(tmp_path / "cache")
    damage(file := next(output.glob("node/*")))
    with pytest.raises(DataError, match=f"{file.name} is missing or damaged"):
        load()
