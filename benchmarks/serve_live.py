"""New nodes on the reference graph, beside lookups: `python -m benchmarks.serve_live [key=value ...]`.

The model is a two-layer SAGE. Its weights do not change the time, so it trains for one step, and the output has only
the nodes that are looked up. Both are kept beside the store. The clients share the machine with the server, and each
sends at a fixed rate. A request's time counts from when it was due, so a slow answer also counts in those behind it.
"""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import UGNN, measure
from benchmarks.workload import prepare
from launch import console
from launch.config import Config
from launch.runs.folder import METRICS
from partition.store.publish import MANIFEST

MODEL = ["model.name=sage", "model.layers=2", "model.hidden=256", "sampler.name=neighbor", "sampler.fanouts=[10,5]"]
NEW_EDGES = 10
LOOKED_UP_NODES = 1000
IDS = 32
LIVE_A_SECOND = 20
LOOKUPS_A_SECOND = 100
SECONDS = 15

Request = Callable[[np.random.Generator], dict[str, Any]]


def build_run(config: Config) -> Path:
    store = Path(config.path("store")).resolve()
    run = store.with_name("live")
    if not (run / METRICS).exists():
        training = ["train.max_steps=1", "train.tensorboard=false", "verify=false"]
        measure([*UGNN, "train", f"store={store}", f"run={run}", *MODEL, *training], store)
    if not (run / "selected" / MANIFEST).exists():
        ids = store.with_name("live.csv")
        ids.write_text("\n".join(["id", *map(str, range(LOOKED_UP_NODES))]))
        measure([*UGNN, "infer", f"run={run}", f"infer.nodes={ids}", "verify=false"], store)
    return run


def send_at_rate(port: int, draw_request: Request, rate: float, count: int) -> dict[str, float]:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    rng = np.random.default_rng()
    bodies = [json.dumps(draw_request(rng)).encode() for _ in range(count)]
    waits = []
    start = time.perf_counter()
    for number, body in enumerate(bodies):
        due = start + number / rate
        time.sleep(max(0, due - time.perf_counter()))
        connection.request("POST", "/embeddings", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        content = response.read()
        waits.append(1000 * (time.perf_counter() - due))
        if response.status != 200 or b"null" in content:
            raise RuntimeError(f"a request failed with {response.status}: {content[:300]!r}")
    return {"requests": count, "p50_ms": float(np.median(waits)), "p99_ms": float(np.percentile(waits, 99))}


def run(config: Config) -> dict[str, Any]:
    def draw_lookup(rng: np.random.Generator) -> dict[str, Any]:
        return {"ids": rng.integers(LOOKED_UP_NODES, size=IDS).tolist()}

    def draw_new_node(rng: np.random.Generator) -> dict[str, Any]:
        node = {"id": -1, "feat": rng.normal(size=config.features).tolist()}
        edges = [{"src": -1, "dst": dst} for dst in rng.integers(config.nodes, size=NEW_EDGES).tolist()]
        return {"ids": [-1], "nodes": [node], "edges": edges}

    folder = build_run(config)
    command = [*UGNN, "serve", f"infer.output={folder / 'selected'}", "serve.port=0", "verify=false"]
    env = os.environ | {"XDG_CACHE_HOME": str(folder.with_name("live-cache"))}
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            port = next(int(url[1]) for line in server.stderr or [] if (url := re.search(r"http://.*:(\d+)", line)))
            results: dict[str, Any] = {"start_seconds": time.perf_counter() - start}
            lookups = (port, draw_lookup, LOOKUPS_A_SECOND, LOOKUPS_A_SECOND * SECONDS)
            results["lookups_alone"] = send_at_rate(*lookups)
            results["first_new_node_ms"] = send_at_rate(port, draw_new_node, 1, 1)["p50_ms"]
            with ThreadPoolExecutor(1) as pool:
                beside = pool.submit(send_at_rate, *lookups)
                results["new_nodes"] = send_at_rate(port, draw_new_node, LIVE_A_SECOND, LIVE_A_SECOND * SECONDS)
                results["lookups_beside_them"] = beside.result()
            return results
        finally:
            server.terminate()


if __name__ == "__main__":
    console.report(run(prepare(sys.argv[1:])), "table")
