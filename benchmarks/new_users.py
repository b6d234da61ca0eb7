"""Users whom training never saw, on MovieLens-100k: `python -m benchmarks.new_users [SEED]`.

A fifth of the users are left out of the store. Each is sent to `/recommend` with half of their ratings, and the list is
scored on the other half, beside that of the most rated movies. The run and the server have every default.
"""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.baselines.movielens import RATINGS
from benchmarks.measure import UGNN, measure
from launch import console

CUTOFF = 10
LEFT_OUT_SHARE = 0.2


def compute_ndcg(listed: list[int], wanted: np.ndarray) -> float:
    discounts = 1 / np.log2(2 + np.arange(CUTOFF))
    return float(np.isin(listed[:CUTOFF], wanted) @ discounts / discounts[: len(wanted)].sum())


def recommend(port: int, user: int, movies: np.ndarray) -> list[int]:
    edges = [{"src": user, "dst": movie} for movie in movies.tolist()]
    body = json.dumps({"ids": [user], "k": CUTOFF, "nodes": [{"id": user}], "edges": edges})
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/recommend", body, {"Content-Type": "application/json"})
    if (response := connection.getresponse()).status != 200:
        raise RuntimeError(f"/recommend failed with {response.status}: {response.read()!r}")
    return json.loads(response.read())["neighbors"][0]


def score_users(port: int, ratings: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> dict[str, dict]:
    """`ratings` has the user and the movie of each of the new users' ratings, in order of time."""
    by_popularity = np.argsort(-counts, kind="stable")
    scores: dict[str, list[tuple[float, float]]] = {"a random half": [], "the earlier half": []}
    for user in np.unique(ratings[:, 0]).tolist():
        movies = ratings[ratings[:, 0] == user, 1]
        for rows, order in zip(scores.values(), (rng.permutation(movies), movies), strict=True):
            sent, wanted = np.array_split(order, 2)
            sent = sent[counts[sent] > 0]  # The store lacks a movie that only new users have rated.
            popular = by_popularity[~np.isin(by_popularity, sent)].tolist()
            rows.append((compute_ndcg(recommend(port, user, sent), wanted), compute_ndcg(popular, wanted)))
    return {
        name: dict(zip(("users", "ndcg@10", "by_popularity"), (len(rows), *np.mean(rows, 0).tolist()), strict=True))
        for name, rows in scores.items()
    }


def run(folder: Path, seed: int) -> dict[str, dict]:
    rng = np.random.default_rng(seed)
    table = np.loadtxt(RATINGS, skiprows=1).astype(np.int64)[:, [0, 1, 3]]
    table = table[table[:, 2].argsort(kind="stable")]
    users = np.unique(table[:, 0])
    is_new = np.isin(table[:, 0], rng.choice(users, round(LEFT_OUT_SHARE * len(users)), replace=False))
    (folder / "tables").mkdir()
    file = folder / "tables" / "edges_user__rates__movie.csv"
    np.savetxt(file, table[~is_new], "%d", ",", header="src,dst,time", comments="")
    store, run = f"store={folder / 'store'}", f"run={folder / 'run'}"
    measure([*UGNN, "partition", f"data.dir={folder / 'tables'}", store], folder)
    measure([*UGNN, "train", store, run, "task.metric=ndcg@10", f"seed={seed}"], folder)
    measure([*UGNN, "infer", run], folder)
    env = os.environ | {"XDG_CACHE_HOME": str(folder)}
    with subprocess.Popen([*UGNN, "serve", run, "serve.port=0"], stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            port = next(int(url[1]) for line in server.stderr or [] if (url := re.search(r"http://.*:(\d+)", line)))
            counts = np.bincount(table[~is_new, 1], minlength=table[:, 1].max() + 1)
            return score_users(port, table[is_new], counts, rng)
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="build") as name:
        console.report(run(Path(name).resolve(), int(sys.argv[1]) if sys.argv[1:] else 0), "table")
