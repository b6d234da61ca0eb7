"""Writes small graphs as tables, and reads stores back with nothing but json and pyarrow."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partition.build import build_store
from partition.config import DataConfig, PartitionConfig
from partition.store.reader import Store


def write(folder, **tables):
    folder.mkdir(parents=True, exist_ok=True)
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    return folder


def build(tmp_path, parts=2, method="auto", overwrite=True, **data):
    """A store in tmp_path/store, from tmp_path/tables unless the tables are named."""
    if "edges" not in data:
        data.setdefault("dir", str(tmp_path / "tables"))
    config = PartitionConfig(parts=parts, method=method)
    build_store(DataConfig(**data), config, str(tmp_path / "store"), overwrite=overwrite)
    return tmp_path / "store"


class Stored:
    """Follows docs/store.md."""

    def __init__(self, root):
        self.root = Path(root)
        self.manifest = json.loads((self.root / "_manifest.json").read_text())
        self.types = [node_type["name"] for node_type in self.manifest["node_types"]]

    def files(self, role, index=0):
        """Each part's rows of one node type or relation."""
        tables = self.manifest["node_types" if role in ("nodes", "clusters") else "relations"]
        number = tables[index]["file"] if role in ("nodes", "edges") else 0
        listed = self.manifest["files"].items()
        names = {f["part"]: name for name, f in listed if (f["role"], f["index"]) == (role, number)}
        files = [pa.ipc.open_file(self.root / names[part]).read_all() for part in sorted(names)]
        if role == "graphs":
            return files
        if role == "clusters":
            return [file.filter(file["node_type"].to_numpy() == index) for file in files]
        if role == "offsets":
            counts = [np.diff(table["list_bounds"]) + 1 for table in tables[: index + 1]]
        else:
            counts = [np.diff(table["bounds"]) for table in tables[: index + 1] if table["file"] == number]
        firsts = np.sum(counts, 0) - counts[-1]
        return [file.slice(first, count) for file, first, count in zip(files, firsts, counts[-1], strict=True)]

    def by_list(self, column, relation=0):
        """A column of a relation's offsets by the destination's id, with 0 for a node that has no row."""
        ids = self.nodes(self.manifest["relations"][relation]["dst_type"])["id"]
        rows = pa.concat_tables(table[:-1] for table in self.files("offsets", relation)).to_pydict()
        return dict.fromkeys(ids, 0) | {ids[node]: x for node, x in zip(rows["node"], rows[column], strict=True)}

    def nodes(self, name=None):
        """The columns of a node type, in the store's order."""
        index = self.types.index(name) if name else 0
        columns = pa.concat_tables(self.files("nodes", index)).to_pydict()
        schema = self.manifest["node_types"][index]
        if schema.get("sparse"):
            width = sum(encoding["width"] for encoding in schema["features"]["encodings"])
            rows = np.zeros((len(columns["id"]), width))
            for row, entries in zip(rows, columns["feat"], strict=True):
                row[[entry["index"] for entry in entries]] = [entry["value"] for entry in entries]
            columns["feat"] = rows.tolist()
        return columns

    def by_id(self, column, name=None):
        nodes = self.nodes(name)
        return dict(zip(nodes["id"], nodes[column], strict=True))

    def labels(self):
        classes = self.manifest["node_types"][0]["classes"]
        return {node: classes[code] if code >= 0 else None for node, code in self.by_id("label").items()}

    def edges(self, *columns, relation=0):
        """Sorted (source id, destination id, *columns)."""
        schema = self.manifest["relations"][relation]
        sources, targets = self.nodes(schema["src_type"])["id"], self.nodes(schema["dst_type"])["id"]
        lists = self.files("offsets", relation)
        dst = np.concatenate([table["node"].to_numpy()[:-1].repeat(np.diff(table["offset"])) for table in lists])
        rows = pa.concat_tables(self.files("edges", relation)).to_pydict()
        ends = [sources[j] for j in rows["src"]], [targets[i] for i in dst]
        return sorted(zip(*ends, *(rows[column] for column in columns), strict=True))

    def relations(self):
        return {schema["name"]: self.edges(relation=i) for i, schema in enumerate(self.manifest["relations"])}


def fingerprint(root):
    return Store(root).manifest.fingerprint


def snapshot(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


def awkward_graph(folder, nodes=90, edges=500, seed=0):
    """Directed and weighted, with text ids and labels, loops, parallel edges, a hub and isolated nodes."""
    rng = np.random.default_rng(seed)
    ids = np.array([f"{i:03d}" for i in rng.permutation(nodes)])
    src, dst = rng.integers(nodes - 5, size=(2, edges))
    dst[:60], dst[60:70] = 0, src[60:70]
    src[70:80], dst[70:80] = src[80:90], dst[80:90]
    return write(
        folder,
        nodes={
            "id": ids,
            "feat": rng.normal(size=(nodes, 6)).astype(np.float32).tolist(),
            "label": rng.choice(["cat", "dog", "emu"], nodes),
            "split": rng.choice(["train", "val", "test"], nodes),
        },
        edges={"src": ids[src], "dst": ids[dst], "weight": rng.uniform(0.5, 2, edges).astype(np.float32)},
    )
