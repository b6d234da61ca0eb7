"""`ugnn serve` under a bounded load on loopback, with a new output swapped in: `python -m benchmarks.serve_load`.

The clients share the machine with the server. Each asks again as soon as it has checked an answer against the output.
"""

import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import UGNN, measure
from launch import console
from launch.serving.app import ARROW
from partition.arrays import to_numpy

NODES = 200_000
CLIENTS = 4
SECONDS = 8
IDS = 32
QUERIES = 1000
MOST_SECONDS = 600


class Client:
    def __init__(self, port: int, vectors: list[np.ndarray], seed: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port)
        self.vectors = vectors
        self.rng = np.random.default_rng(seed)
        self.outputs = dict[str, int]()

    def post(self, path: str, ids: np.ndarray, accept: str = "application/json") -> bytes:
        body = json.dumps({"ids": ids.tolist()}).encode()
        headers = {"Content-Type": "application/json", "Accept": accept}
        self.connection.request("POST", path, body, headers)
        if (response := self.connection.getresponse()).status != 200:
            raise RuntimeError(f"{path} failed with {response.status}: {response.read()!r}")
        return response.read()

    def embeddings(self, arrow: bool) -> None:
        ids = self.rng.integers(NODES, size=IDS)
        if arrow:
            table = pa.ipc.open_stream(self.post("/embeddings", ids, ARROW)).read_next_batch()
            version = table.schema.metadata[b"version"].decode()
            rows = to_numpy(table["embedding"])
        else:
            answer = json.loads(self.post("/embeddings", ids))
            version = answer["version"]
            rows = np.array(answer["embedding"], np.float32)
        if not np.array_equal(rows, self.vectors[self.outputs.setdefault(version, len(self.outputs))][ids]):
            raise RuntimeError(f"an answer of version {version} is not that output's")

    def neighbors(self) -> None:
        self.post("/neighbors", self.rng.integers(NODES, size=1))


def load(clients: list[Client], ask: Callable[[Client], None], done: Callable[[Client, float], bool]) -> dict[str, Any]:
    start = time.perf_counter()

    def keep_asking(client: Client) -> list[float]:
        clock = [time.perf_counter()]
        while not done(client, clock[-1] - start):
            if clock[-1] - start > MOST_SECONDS:
                raise RuntimeError(f"the load has run for {MOST_SECONDS} s")
            ask(client)
            clock.append(time.perf_counter())
        return np.diff(clock).tolist()

    with ThreadPoolExecutor(len(clients)) as pool:
        waits = 1000 * np.concatenate(list(pool.map(keep_asking, clients)))
    rate = len(waits) / (time.perf_counter() - start)
    return {"requests": len(waits), "a_second": rate, "p50_ms": np.median(waits), "p99_ms": np.percentile(waits, 99)}


def recall(client: Client, vectors: np.ndarray) -> float:
    ids = np.arange(0, NODES, NODES // QUERIES)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    answers = zip(ids, json.loads(client.post("/neighbors", ids))["neighbors"], strict=True)
    return float(np.mean([np.isin(near, np.argpartition(-(unit @ unit[i]), 11)[:11]) for i, near in answers]))


def run(folder: Path) -> dict[str, Any]:
    store = f"store={folder / 'store'}"
    vectors = []
    measure([*UGNN, "generate", f"out={folder / 'tables'}", f"nodes={NODES}"], folder)
    measure([*UGNN, "partition", f"data.dir={folder / 'tables'}", store], folder)
    for seed in range(2):
        measure([*UGNN, "train", store, f"run={folder / str(seed)}", f"seed={seed}", "train.epochs=2"], folder)
        measure([*UGNN, "infer", f"run={folder / str(seed)}"], folder)
        table = pq.read_table(folder / str(seed) / "embeddings" / "node").sort_by("id")
        vectors.append(to_numpy(table["embedding"].combine_chunks()))
    serve = [*UGNN, "serve", f"run={folder / '0'}", "serve.port=0"]
    env = os.environ | {"XDG_CACHE_HOME": str(folder)}
    start = time.perf_counter()
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            port = next(int(url[1]) for line in server.stderr or [] if (url := re.search(r"http://.*:(\d+)", line)))
            results: dict[str, Any] = {"first_start_seconds": time.perf_counter() - start}
            results["recall_at_10"] = recall(Client(port, vectors, 0), vectors[0])
            asks: dict[str, Callable[[Client], None]] = {
                "json": partial(Client.embeddings, arrow=False),
                "arrow": partial(Client.embeddings, arrow=True),
                "neighbors": Client.neighbors,
            }

            def clients() -> list[Client]:
                return [Client(port, vectors, seed) for seed in range(CLIENTS)]

            results |= {name: load(clients(), ask, lambda _, seconds: seconds > SECONDS) for name, ask in asks.items()}
            swap = [
                *UGNN,
                "infer",
                f"run={folder / '1'}",
                f"infer.output={folder / '0' / 'embeddings'}",
                "overwrite=true",
            ]
            with subprocess.Popen(swap, stdout=subprocess.DEVNULL):
                results["arrow_through_a_swap"] = load(
                    clients(), asks["arrow"], lambda client, _: len(client.outputs) > 1
                )
            return results
        finally:
            server.terminate()


if __name__ == "__main__":
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as name:
        console.report(run(Path(name).resolve()), "table")
