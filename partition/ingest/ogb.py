"""A data set of the Open Graph Benchmark, in the folder that the `ogb` package downloads. Nothing is unpickled."""

import logging
import posixpath
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.csv

from partition.config import EdgeTableConfig, GraphTableConfig, NodeTableConfig
from partition.errors import DataError
from partition.files.location import Location
from partition.ingest.feeds import Feed, FeedTable, Npy, column_of, counting, in_memory
from partition.ingest.files import reading
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, Source, Sources

log = logging.getLogger(__name__)

_SPLITS = np.array(["", "train", "valid", "test"])
_ROWS = 1 << 20


def is_ogb(folder: Location) -> bool:
    names = ("num-node-list.csv.gz", "num-node-dict.csv.gz", "data.npz", "num_nodes_dict.npz")
    return any((folder / "raw" / name).exists() for name in names)


def _csv(file: Location, kind: pa.DataType) -> Feed:
    def feed(rows: int) -> Iterator[np.ndarray]:
        with reading(file) as (content, _):
            if not (line := content.readline()):
                return
            names = [str(column) for column in range(line.count(b",") + 1)]
            content.seek(0)
            options = (
                pyarrow.csv.ReadOptions(use_threads=False, column_names=names),
                pyarrow.csv.ParseOptions(ignore_empty_lines=False),  # An empty line is a missing label.
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, kind)),
            )
            with pyarrow.csv.open_csv(content, *options) as blocks:
                for block in blocks:
                    yield np.stack([column.to_numpy(zero_copy_only=False) for column in block.columns], 1)

    return feed


def _whole(feed: Feed | None) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(values.reshape(-1) for values in (feed(_ROWS) if feed else []))])


def _owners(counts: np.ndarray) -> Feed:
    """For each row, which of the runs of these lengths it is in."""
    ends = np.cumsum(counts)
    return lambda rows: (np.searchsorted(ends, numbers, "right") for numbers in counting(int(ends[-1]))(rows))


@dataclass
class _Folder:
    root: Location

    @cached_property
    def files(self) -> dict[str, Location]:
        paths = [path for name in ("raw", "split") for path in self.root.fs.find((self.root / name).path)]
        return {posixpath.relpath(path, self.root.path): Location(self.root.fs, path) for path in sorted(paths)}

    def members(self, name: str) -> list[str]:
        if name not in self.files:
            return []
        with reading(self.files[name]) as (content, _), zipfile.ZipFile(content) as archive:
            return [member.removesuffix(".npy") for member in archive.namelist()]

    def feed(self, text: str, archive: str, member: str, kind: pa.DataType = pa.float64()) -> Feed | None:  # noqa: B008
        """A column that is either a CSV file or, in the largest data sets, a member of an archive."""
        if file := self.files.get(f"raw/{text}.csv.gz"):
            return _csv(file, kind)
        return Npy(self.files[f"raw/{archive}.npz"], member) if member in self.members(f"raw/{archive}.npz") else None

    def splits(self, count: int, node_type: str = "") -> dict[str, Feed]:
        found: dict[str, np.ndarray] = {}
        for name, file in self.files.items():
            *folders, stem = name.removesuffix(".csv.gz").split("/")
            if folders[0] == "split" and "/".join(folders[2:]) == node_type and stem in _SPLITS:
                rows = _whole(_csv(file, pa.int64()))
                if len(rows) and not 0 <= rows.min() <= rows.max() < count:
                    raise DataError(f"{file} names a row outside 0 to {count - 1}")
                found.setdefault(folders[1], np.zeros(count, np.int8))[rows] = _SPLITS.tolist().index(stem)

        def words(codes: np.ndarray) -> Feed:
            return lambda rows: map(_SPLITS.take, in_memory(codes)(rows))

        return {"split" if len(found) == 1 else f"split_{name}": words(codes) for name, codes in found.items()}

    def source(self, key: str, config: type, count: int, feeds: dict[str, Feed | None]) -> Source:
        table = FeedTable(f"{self.root} ({key})", count, {name: feed for name, feed in feeds.items() if feed})
        return Source(f"data.{key}", config(path=str(self.root)), [table] if count else [], list(self.files.values()))

    def nodes(self, name: str, counts: np.ndarray, typed: bool) -> Source[NodeTableConfig]:
        def column(text: str, member: str, folder: str = "node-feat", archive: str = "data") -> Feed | None:
            if typed:
                return self.feed(f"{folder}/{name}/{text}", member if archive == "data" else archive, name)
            return self.feed(text, archive, member)

        count = int(counts.sum())
        feeds = {
            "id": counting(count),
            "feat": column("node-feat", "node_feat"),
            "label": column("node-label", "node_label", "node-label", "node-label"),
            "time": column("node_year", "node_year"),
        }
        feeds |= {"graph_id": _owners(counts)} if len(counts) > 1 else self.splits(count, name * typed)
        return self.source(f"nodes.{name}", NodeTableConfig, count, feeds)

    def edges(self, key: tuple[str, str, str], sizes: dict[str, np.ndarray], typed: bool) -> Source[EdgeTableConfig]:
        def column(text: str, member: str, archive: str = "", kind: pa.DataType = pa.float64()) -> Feed | None:  # noqa: B008
            if typed:
                return self.feed(f"relations/{'___'.join(key)}/{text}", archive or member, "___".join(key), kind)
            return self.feed(text, "data", member, kind)

        counts = _whole(column("num-edge-list", "num_edges_list", "num_edges_dict", pa.int64()))
        pairs = column("edge", "edge_index", "edge_index_dict", pa.int64())
        if pairs is None or len(counts) != len(sizes[key[0]]):
            raise DataError(f"{self.root} is not a whole OGB data set: the edges of {key[1]!r} are missing")
        if isinstance(pairs, Npy):
            pairs.transpose()

        def end(side: int, nodes: np.ndarray) -> Feed:
            """Each graph of a set numbers its nodes from 0."""
            firsts, ends = np.cumsum(nodes) - nodes, np.cumsum(counts)

            def feed(rows: int) -> Iterator[np.ndarray]:
                done = 0
                for local in column_of(pairs, side)(rows):
                    yield local + firsts[np.searchsorted(ends[:-1], np.arange(done, done + len(local)), "right")]
                    done += len(local)

            return feed

        feeds = {
            "src": end(0, sizes[key[0]]),
            "dst": end(1, sizes[key[2]]),
            "feat": column("edge-feat", "edge_feat"),
            "weight": column("edge_weight", "edge_weight"),
            "time": column("edge_year", "edge_year"),
            "relation": None if typed else column("edge_reltype", "edge_reltype"),
        }
        return self.source(f"edges.{key[1]}", EdgeTableConfig, int(counts.sum()), feeds)

    def types(self) -> tuple[dict[str, np.ndarray], list[tuple[str, str, str]]]:
        """Each node type's count in each graph, and the relations. Both are empty for a plain graph."""
        names = self.members("raw/num_nodes_dict.npz")
        sizes = {name: _whole(Npy(self.files["raw/num_nodes_dict.npz"], name)) for name in names}
        relations = self.members("raw/edge_index_dict.npz")
        if file := self.files.get("raw/num-node-dict.csv.gz"):
            with reading(file) as (content, _):
                sizes = {name: np.array(n) for name, n in pyarrow.csv.read_csv(content).to_pydict().items()}
            relations = [name.split("/")[2] for name in self.files if name.endswith("/edge.csv.gz")]
        keys = [(src, name, dst) for src, name, dst in sorted(relation.split("___") for relation in relations)]
        return dict(sorted(sizes.items())), keys


def open_ogb(root: Location) -> Sources:
    folder = _Folder(root)
    sizes, relations = folder.types()
    if not (typed := bool(sizes)):
        sizes = {DEFAULT_TYPE: _whole(folder.feed("num-node-list", "data", "num_nodes_list", pa.int64()))}
        relations = [(DEFAULT_TYPE, DEFAULT_RELATION, DEFAULT_TYPE)]
    sources = Sources(
        {name: folder.nodes(name, counts, typed) for name, counts in sizes.items()},
        {key: folder.edges(key, sizes, typed) for key in relations},
    )
    if (count := len(next(iter(sizes.values())))) > 1:
        feeds = {"graph_id": counting(count), "label": folder.feed("graph-label", "graph-label", "graph_label")}
        sources.graphs = folder.source("graphs", GraphTableConfig, count, feeds | folder.splits(count))
    if pickles := [name for name in folder.files if name.endswith(".pt")]:
        log.warning(f"{root / pickles[0]} and its like are pickles, which are never opened: their splits are left out")
    return sources
