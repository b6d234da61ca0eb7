"""Serves a graph without some of its rows, and embeds the whole of it as the reference."""

import json

import numpy as np
import pyarrow.parquet as pq

from launch.inference.job import infer
from launch.serving.bodies import Lookup, Recommend
from launch.serving.live import open_live_service
from launch.serving.versions import Versions
from launch.training.job import train
from partition.files.location import Location
from tests.graphs import build, write
from tests.jobs import config


def as_columns(rows):
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}


def open_service(output, *arguments):
    settings, output = config(*arguments), Location.of(output)
    return Versions(output, None, open_live=lambda *loaded: open_live_service(settings, output, *loaded)).current.live


class Case:
    """`stored` and `new` map the names of tables, such as `nodes_user` or `edges_a__r__b`, to lists of rows."""

    def __init__(self, folder, ranks, stored, new, links=None, **data):
        self.folder, self.ranks, self.stored, self.new, self.links, self.data = folder, ranks, stored, new, links, data
        self.store = self.build("before", stored)
        self.run = folder / "run"
        self.additions = {"nodes": [], "edges": []}
        for table, rows in new.items():
            kind, _, name = table.partition("_")
            named = {"type" if kind == "nodes" else "relation": name} if name else {}
            self.additions[kind] += [row | named for row in rows]

    def build(self, name, tables, **like):
        folder = write(self.folder / name / "tables", **{table: as_columns(rows) for table, rows in tables.items()})
        if self.links:
            paths = {ntype: str(folder / f"nodes_{ntype}.parquet") for ntype in self.links}
            like |= {
                "nodes": {ntype: {"path": paths[ntype], "links": self.links[ntype]} for ntype in paths},
                "edges": {},
            }
        return build(self.folder / name, 3, "hash", **self.data, **like)

    def train(self, *arguments):
        small = ["model.hidden=8", "model.heads=2", "train.max_steps=2", "train.tensorboard=false", "device=cpu"]
        train(config(f"store={self.store}", f"run={self.run}", *small, *arguments), self.ranks)
        infer(config(f"run={self.run}", "device=cpu"), self.ranks)
        return self.serve()

    def serve(self, *arguments):
        self.service = open_service(self.run / "embeddings", *arguments)
        assert not isinstance(self.service, str), self.service
        return self

    def rebuild(self, *arguments):
        """Returns the folder that `ugnn infer` writes for a store with the new rows."""
        tables = {name: rows + self.new.get(name, []) for name, rows in self.stored.items()}
        store, output = self.build("after", tables, like=str(self.store)), self.folder / "rebuilt"
        given = [f"run={self.run}", f"store={store}", f"infer.output={output}", "overwrite=true", "device=cpu"]
        infer(config(*given, *arguments), self.ranks)
        return output

    def ask(self, method, ids, **keys):
        body = (Recommend if method == "recommend" else Lookup).model_validate_json(
            json.dumps({"ids": ids} | self.additions | keys)
        )
        known, columns = getattr(self.service, method)(body)
        assert known.all()
        return {name: values.to_pylist() for name, values in columns.items()}

    def assert_equals_rebuilt(self):
        """Asks for every node at once, and for each new node alone."""
        output = self.rebuild()
        has_changed = False
        for folder in (path for path in output.iterdir() if path.is_dir()):
            expected = pq.read_table(folder).to_pydict()
            before = pq.read_table(self.run / "embeddings" / folder.name).to_pydict()
            old_rows = dict(zip(before["id"], before["embedding"], strict=True))
            found = self.ask("embed", expected["id"], type=folder.name)
            np.testing.assert_allclose(found["embedding"], expected["embedding"], atol=1e-4, rtol=1e-5)
            for name, row in zip(expected["id"], expected["embedding"], strict=True):
                if name not in old_rows:
                    has_changed = True
                    alone = self.ask("embed", [name], type=folder.name)
                    np.testing.assert_allclose(alone["embedding"][0], row, atol=1e-4, rtol=1e-5)
            if "probabilities" in expected:
                predicted = self.ask("predict", expected["id"], type=folder.name)
                np.testing.assert_allclose(predicted["probabilities"], expected["probabilities"], atol=1e-4)
        assert has_changed


def draw_nodes(rng, ids, labelled=True, **columns):
    """`columns` has a function of the generator for each further column."""
    rows = [{"id": i, "feat": rng.normal(size=4).tolist()} for i in ids]
    for number, row in enumerate(rows):
        row |= {name: draw(rng) for name, draw in columns.items()}
        if labelled:
            row |= {"label": int(rng.integers(3)), "split": ["train", "val", "test"][number % 3]}
    return rows


def draw_edges(rng, pairs, **columns):
    return [{"src": int(u), "dst": int(v)} | {name: draw(rng) for name, draw in columns.items()} for u, v in pairs]


def draw_ring(rng, nodes, edges):
    """Edges are short, so most nodes are many hops from any few."""
    src = rng.integers(nodes, size=edges)
    return np.stack([src, (src + rng.choice([-3, -2, -1, 1, 2, 3], edges)) % nodes], 1)
