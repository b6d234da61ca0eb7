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
from partition.external.team import Team
from partition.files.location import Location
from partition.ingest.agreement import require_same_files
from partition.ingest.feeds import Feed, FeedTable, NpyFeed, feed_array, feed_column, feed_range
from partition.ingest.files import open_content
from partition.ingest.sources import DEFAULT_RELATION, DEFAULT_TYPE, Source, Sources

log = logging.getLogger(__name__)

_SPLITS = np.array(["", "train", "valid", "test"])
_ROWS = 1 << 20


def is_ogb(folder: Location) -> bool:
    names = ("num-node-list.csv.gz", "num-node-dict.csv.gz", "data.npz", "num_nodes_dict.npz")
    return any((folder / "raw" / name).exists() for name in names)


def _feed_csv(file: Location, dtype: pa.DataType) -> Feed:
    """Returns a feed of one of OGB's CSV files, which have no header."""

    def feed(rows: int, first: int) -> Iterator[np.ndarray]:
        with open_content(file) as (content, _):
            line = content.readline()
            if not line:
                return
            names = [str(column) for column in range(line.count(b",") + 1)]
            content.seek(0)
            options = (
                pyarrow.csv.ReadOptions(use_threads=False, column_names=names),
                pyarrow.csv.ParseOptions(ignore_empty_lines=False),  # An empty line is a missing label.
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, dtype)),
            )
            with pyarrow.csv.open_csv(content, *options) as blocks:
                for block in blocks:
                    if first < len(block):
                        yield np.stack([column.to_numpy(zero_copy_only=False) for column in block[first:].columns], 1)
                    first = max(first - len(block), 0)

    return feed


def _read_whole(feed: Feed | None) -> np.ndarray:
    """Returns all of a feed's values as one vector, which is empty where there is no feed."""
    chunks = [values.reshape(-1) for values in feed(_ROWS, 0)] if feed else []
    return np.concatenate([np.empty(0, np.int64), *chunks])


def _feed_graph_ids(counts: np.ndarray) -> Feed:
    """Returns a feed of each node's graph, given how many nodes each graph has."""
    ends = np.cumsum(counts)
    feed_nodes = feed_range(int(ends[-1]))
    return lambda rows, first: (np.searchsorted(ends, nodes, "right") for nodes in feed_nodes(rows, first))


@dataclass
class _OgbFolder:
    """The `raw` and `split` folders of one data set."""

    root: Location

    @cached_property
    def files(self) -> dict[str, Location]:
        paths = [path for name in ("raw", "split") for path in self.root.fs.find((self.root / name).path)]
        return {posixpath.relpath(path, self.root.path): Location(self.root.fs, path) for path in sorted(paths)}

    def list_arrays(self, name: str) -> list[str]:
        """Lists the arrays of a .npz file, or none if there is no such file."""
        if name not in self.files:
            return []
        with open_content(self.files[name]) as (content, _), zipfile.ZipFile(content) as archive:
            return [member.removesuffix(".npy") for member in archive.namelist()]

    def open_feed(self, text: str, archive: str, member: str, dtype: pa.DataType = pa.float64()) -> Feed | None:  # noqa: B008
        """Opens a column: the CSV file `text` or, in the largest data sets, a `member` of an `archive`."""
        if file := self.files.get(f"raw/{text}.csv.gz"):
            return _feed_csv(file, dtype)
        return (
            NpyFeed(self.files[f"raw/{archive}.npz"], member)
            if member in self.list_arrays(f"raw/{archive}.npz")
            else None
        )

    def read_splits(self, count: int, node_type: str = "") -> dict[str, Feed]:
        """Returns a column of `train`, `valid` and `test` for each of the data set's splits."""
        codes_by_split: dict[str, np.ndarray] = {}
        for name, file in self.files.items():
            *folders, stem = name.removesuffix(".csv.gz").split("/")
            if folders[0] == "split" and "/".join(folders[2:]) == node_type and stem in _SPLITS:
                rows = _read_whole(_feed_csv(file, pa.int64()))
                if len(rows) and not 0 <= rows.min() <= rows.max() < count:
                    raise DataError(f"{file} names a row outside 0 to {count - 1}")
                codes_by_split.setdefault(folders[1], np.zeros(count, np.int8))[rows] = _SPLITS.tolist().index(stem)

        def feed_words(codes: np.ndarray) -> Feed:
            return lambda rows, first: map(_SPLITS.take, feed_array(codes)(rows, first))

        return {
            "split" if len(codes_by_split) == 1 else f"split_{name}": feed_words(codes)
            for name, codes in codes_by_split.items()
        }

    def make_source(self, key: str, config: type, count: int, feeds: dict[str, Feed | None]) -> Source:
        table = FeedTable(f"{self.root} ({key})", count, {name: feed for name, feed in feeds.items() if feed})
        return Source(f"data.{key}", config(path=str(self.root)), [table] if count else [], list(self.files.values()))

    def open_nodes(self, ntype: str, counts: np.ndarray, is_typed: bool) -> Source[NodeTableConfig]:
        """Opens one node type. `counts` has its number of nodes in each graph."""

        def open_column(text: str, member: str, folder: str = "node-feat", archive: str = "data") -> Feed | None:
            if is_typed:
                return self.open_feed(f"{folder}/{ntype}/{text}", member if archive == "data" else archive, ntype)
            return self.open_feed(text, archive, member)

        count = int(counts.sum())
        feeds = {
            "id": feed_range(count),
            "feat": open_column("node-feat", "node_feat"),
            "label": open_column("node-label", "node_label", "node-label", "node-label"),
            "time": open_column("node_year", "node_year"),
        }
        if len(counts) > 1:
            feeds["graph_id"] = _feed_graph_ids(counts)
        else:
            feeds |= self.read_splits(count, ntype if is_typed else "")
        return self.make_source(f"nodes.{ntype}", NodeTableConfig, count, feeds)

    def open_edges(
        self, key: tuple[str, str, str], sizes: dict[str, np.ndarray], is_typed: bool
    ) -> Source[EdgeTableConfig]:
        """Opens one relation. `sizes` has each node type's number of nodes in each graph."""

        def open_column(text: str, member: str, archive: str = "", dtype: pa.DataType = pa.float64()) -> Feed | None:  # noqa: B008
            if is_typed:
                return self.open_feed(f"relations/{'___'.join(key)}/{text}", archive or member, "___".join(key), dtype)
            return self.open_feed(text, "data", member, dtype)

        counts = _read_whole(open_column("num-edge-list", "num_edges_list", "num_edges_dict", pa.int64()))
        pairs = open_column("edge", "edge_index", "edge_index_dict", pa.int64())
        if pairs is None or len(counts) != len(sizes[key[0]]):
            raise DataError(f"{self.root} is not a whole OGB data set: the edges of {key[1]!r} are missing")
        if isinstance(pairs, NpyFeed):
            pairs.transpose()

        def feed_end(side: int, nodes: np.ndarray) -> Feed:
            """Each graph of a set numbers its nodes from 0."""
            first_nodes = np.cumsum(nodes) - nodes
            edge_ends = np.cumsum(counts)

            def feed(rows: int, first: int) -> Iterator[np.ndarray]:
                num_read = first
                for local in feed_column(pairs, side)(rows, first):
                    graphs = np.searchsorted(edge_ends[:-1], np.arange(num_read, num_read + len(local)), "right")
                    yield local + first_nodes[graphs]
                    num_read += len(local)

            return feed

        feeds = {
            "src": feed_end(0, sizes[key[0]]),
            "dst": feed_end(1, sizes[key[2]]),
            "feat": open_column("edge-feat", "edge_feat"),
            "weight": open_column("edge_weight", "edge_weight"),
            "time": open_column("edge_year", "edge_year"),
            "relation": None if is_typed else open_column("edge_reltype", "edge_reltype"),
        }
        return self.make_source(f"edges.{key[1]}", EdgeTableConfig, int(counts.sum()), feeds)

    def read_types(self) -> tuple[dict[str, np.ndarray], list[tuple[str, str, str]]]:
        """Returns each node type's count in each graph, and the relations. A plain graph has neither."""
        names = self.list_arrays("raw/num_nodes_dict.npz")
        sizes = {name: _read_whole(NpyFeed(self.files["raw/num_nodes_dict.npz"], name)) for name in names}
        relations = self.list_arrays("raw/edge_index_dict.npz")
        if file := self.files.get("raw/num-node-dict.csv.gz"):
            with open_content(file) as (content, _):
                sizes = {name: np.array(n) for name, n in pyarrow.csv.read_csv(content).to_pydict().items()}
            relations = [name.split("/")[2] for name in self.files if name.endswith("/edge.csv.gz")]
        keys = [(src, name, dst) for src, name, dst in sorted(relation.split("___") for relation in relations)]
        return dict(sorted(sizes.items())), keys


def open_ogb(root: Location, team: Team) -> Sources:
    folder = _OgbFolder(root)
    require_same_files(team, "data.dir", list(folder.files.values()), root / "raw")
    sizes, relations = folder.read_types()
    is_typed = bool(sizes)
    if not is_typed:
        sizes = {DEFAULT_TYPE: _read_whole(folder.open_feed("num-node-list", "data", "num_nodes_list", pa.int64()))}
        relations = [(DEFAULT_TYPE, DEFAULT_RELATION, DEFAULT_TYPE)]
    sources = Sources(
        {name: folder.open_nodes(name, counts, is_typed) for name, counts in sizes.items()},
        {key: folder.open_edges(key, sizes, is_typed) for key in relations},
    )
    num_graphs = len(next(iter(sizes.values())))
    if num_graphs > 1:
        feeds = {
            "graph_id": feed_range(num_graphs),
            "label": folder.open_feed("graph-label", "graph-label", "graph_label"),
        }
        sources.graphs = folder.make_source(
            "graphs", GraphTableConfig, num_graphs, feeds | folder.read_splits(num_graphs)
        )
    if pickles := [name for name in folder.files if name.endswith(".pt")]:
        log.warning(f"{root / pickles[0]} and its like are pickles, which are never opened: their splits are left out")
    return sources
