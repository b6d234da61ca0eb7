"""A store spread over hosts. Each maps the parts that it owns and asks the owners for the rest."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from partition.arrays import to_numpy
from partition.errors import DataError
from partition.manifest import FileRole
from partition.store import Store
from sampling.column import Column
from sampling.kernels import relabel
from sampling.ownership import assign_parts
from sampling.ranks import Channel, Ranks
from unified.ops.rows import Rows, row_addresses


class ShardedGraph:
    """Opening it, and every method that takes a channel, is collective."""

    def __init__(self, url: str, ranks: Ranks) -> None:
        self.ranks = ranks
        with ranks.together():
            self.store = Store(url)
            self.manifest = self.store.manifest
            copy = {"fingerprint": self.manifest.fingerprint, "parts": self.store.parts_present()}
        copies = ranks.main.gather_json(copy)
        with ranks.together():
            if len({copy["fingerprint"] for copy in copies}) > 1:
                raise DataError(f"the hosts' copies of the store {url} are of different builds")
            owners = assign_parts(self.manifest.parts, [copies[host[0]]["parts"] for host in ranks.hosts])
            self.parts = [part for part, host in enumerate(owners) if host == ranks.host]
        for turn in (
            ranks.local_rank == 0,
            ranks.local_rank > 0,
        ):  # A remote part is downloaded once for a host.
            with ranks.together():
                if turn:
                    self.store.map(self.parts)
        self._peers = np.array([ranks.hosts[host][ranks.local_rank % len(ranks.hosts[host])] for host in owners])
        self._type_index = {node_type.name: i for i, node_type in enumerate(self.manifest.node_types)}
        # A host with no parts has no file from which to learn a column's type, yet must ask for its rows.
        self._layouts = {
            key: value for found in ranks.main.gather_json(self._own_layouts()) for key, value in found.items()
        }
        self._columns: dict[str, Column] = {}

    @property
    def spans_hosts(self) -> bool:
        return len(self.ranks.hosts) > 1

    def _own_layouts(self) -> dict[str, tuple[tuple[int, ...], str]]:
        layouts = {}
        for file in self.manifest.files.values():
            if [file.part] == self.parts[:1]:
                table = self.store.table(file.part, file.role, file.index)
                for name in set(table.schema.names) - {"id"}:
                    values = to_numpy(table[name])
                    layouts[f"{file.role}/{file.index}/{name}"] = values.shape[1:], values.dtype.str
        return layouts

    def _column(self, role: FileRole, index: int, name: str, bounds: list[int]) -> Column:
        key = f"{role}/{index}/{name}"
        if key not in self._columns:
            pieces = {part: to_numpy(self.store.table(part, role, index)[name]) for part in self.parts}
            shape, element = self._layouts[key]
            self._columns[key] = Column(bounds, pieces, tuple(shape), np.dtype(element))
        return self._columns[key]

    def node_column(self, node_type: str, name: str) -> Column:
        return self._column("nodes", self._type_index[node_type], name, self.manifest.node_type(node_type).bounds)

    def edge_column(self, relation: int, name: str) -> Column:
        return self._column("edges", relation, name, self.manifest.relations[relation].bounds)

    @cached_property
    def spans(self) -> list[Column]:
        """For each relation, and each destination, the numbers of its first edge and of the one after its last."""
        columns = []
        for index, relation in enumerate(self.manifest.relations):
            offsets = {part: to_numpy(self.store.table(part, "offsets", index)["offset"]) for part in self.parts}
            for part, own in offsets.items():  # The sampler reads between them by address.
                if own[[0, -1]].tolist() != relation.bounds[part : part + 2] or (own[1:] < own[:-1]).any():
                    raise DataError(f"part {part} of the store is damaged: its offsets do not match its edges")
            pairs = {p: np.lib.stride_tricks.as_strided(o, (len(o) - 1, 2), o.strides * 2) for p, o in offsets.items()}
            columns.append(Column(self.manifest.node_type(relation.dst_type).bounds, pairs, (2,), np.dtype(np.int64)))
        return columns

    def on_host(self, node_type: str) -> np.ndarray:
        bounds = self.manifest.node_type(node_type).bounds
        return np.concatenate([np.empty(0, np.int64), *(np.arange(bounds[p], bounds[p + 1]) for p in self.parts)])

    def user_ids(self, node_type: str, part: int) -> pa.Array:
        return self.store.table(part, "nodes", self._type_index[node_type])["id"]

    def fetch(self, column: Column, nodes: np.ndarray, channel: Channel) -> Rows:
        """Any nodes' rows. Local ones stay in place, and each remote one is sent once."""
        rows = column.rows(nodes)
        if self.spans_hosts:
            remote = np.flatnonzero(rows.addresses == 0)
            wanted, places = relabel(nodes[remote])
            route = self.route(column, wanted, channel)
            received = route.reply(column.take(route.asked))
            rows.addresses[remote] = row_addresses(received)[route.places[places]]
            rows.owners.append(received)
        return rows

    def route(self, column: Column, nodes: np.ndarray, channel: Channel) -> "Route":
        return Route(nodes, self._peers[np.searchsorted(column.bounds, nodes, side="right") - 1], channel)


class Route:
    """Puts a question about each node to a rank of the host that owns it."""

    def __init__(self, nodes: np.ndarray, peers: np.ndarray, channel: Channel) -> None:
        self._channel, order = channel, np.argsort(peers.astype(np.uint16), kind="stable")
        self._sent = np.bincount(peers, minlength=channel.size)
        self._received = channel.announce(self._sent)
        self.asked = channel.exchange(nodes[order], self._sent, self._received)
        """The nodes that this rank must answer for."""
        self.places = np.empty_like(order)
        """Where each node's answer will be in a reply."""
        self.places[order] = np.arange(len(order))

    def reply(self, answers: np.ndarray) -> np.ndarray:
        return self._channel.exchange(answers, self._received, self._sent)

    def reply_lists(
        self, offsets: np.ndarray, lists: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Answers each asked node with a run of values. Returns the same for the nodes given, in their order."""
        lengths = self.reply(np.diff(offsets))
        arrived = offsets_of(lengths)
        sending, receiving = (
            np.diff(offsets[offsets_of(self._received)]),
            np.diff(arrived[offsets_of(self._sent)]),
        )
        ordered = offsets_of(lengths[self.places])
        gather = np.arange(ordered[-1]) + np.repeat(arrived[self.places] - ordered[:-1], np.diff(ordered))
        return ordered, {name: self._channel.exchange(v, sending, receiving)[gather] for name, v in lists.items()}


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
