"""Where a layer-wise pass keeps its states, and how a chunk gets its blocks and its rows of them.

A state is a `Column` on the host, or `ShardedRows` on the GPUs. From the host, each distinct row that a chunk reads is
copied to the GPU once. Between GPUs, rows travel by an all-to-all for each chunk, and never touch a host.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
import psutil
import torch
from torch import Tensor

from launch.inference.budget import PassBudget
from launch.inference.halo import HaloCache, Sources
from launch.inference.walks import WalkCutter
from partition.external.budget import format_bytes
from sampling.data.chunks import Chunk
from sampling.data.column import Column
from sampling.data.coverage import Coverage
from sampling.data.row_routes import RowRequest, RowRoute, ShardedRows
from sampling.data.row_shards import RowShards
from sampling.data.scratch import ScratchColumn
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.device.copies import to_dtype
from sampling.neighbors.blocks import Fanout
from sampling.neighbors.filters import EdgeFilter
from sampling.neighbors.needs import Needs
from unified import Graph
from unified.execution.chunked import reduce_over_edge_chunks

log = logging.getLogger(__name__)

State = Column | ShardedRows
"""A row for each node of one type."""
_Result = TypeVar("_Result")

MIN_PIECE_EDGES = 256
"""The pieces of two hops multiply, so none is made smaller than this, whatever the budget."""
_ADDRESS_BYTES = 16  # a row's node and its address, while the host gathers it


@dataclass(frozen=True)
class ChunkReads:
    """What a computation reads for each chunk of one type's nodes."""

    ntype: str
    needs: Needs
    fanouts: Sequence[Fanout] = ()
    """One for each block. With none, there is one block without edges."""
    sources: Mapping[str, State] = field(default_factory=dict)
    """By node type, the states that are read at the first block's sources."""
    destinations: Mapping[Any, State] = field(default_factory=dict)
    """Under any keys, the states that are read at the chunk's own nodes."""
    can_split_hubs: bool = True
    """Whether a node's in-edges may be taken a piece at a time."""
    walk_edge_bytes: int = 0
    """If the walks of two hops may be taken a piece at a time, what each edge of a piece costs."""
    follows_shards: bool = True
    """Whether each rank's chunks lie in its own shards, as they do unless the cut was given `runs`."""
    prunes: bool = False
    """Whether a bundled block may leave out the node types that do not send to the chunk's type."""


@dataclass
class ChunkInputs:
    """What `ChunkReads` asks for, for one chunk, on the device."""

    blocks: list[Graph]
    sources: dict[str, Any]
    destinations: dict[Any, Any]


class StateKeeper:
    """Runs computations over chunks, and keeps their results. Every rank must call the same methods."""

    def __init__(self, graph: ShardedGraph, coverage: Coverage, halo: HaloCache, budget: PassBudget) -> None:
        self._graph = graph
        self._coverage = coverage
        self._halo = halo
        self._budget = budget
        self._pipeline = budget.pipeline
        self._channel = graph.ranks.main
        self._shards = {ntype: RowShards(graph, ntype) for ntype in graph.ntypes} if budget.pipeline.is_gpu else {}
        self._on_device: WeakSet[ShardedRows] = WeakSet()
        self._has_warned = False

    def cut(
        self,
        ntype: str,
        node_bytes: int,
        edge_bytes: int = 0,
        reach: int = 1,
        runs: list[range] | None = None,
        list_bytes: int = 0,
    ) -> list[Chunk]:
        """Works like `PassBudget.cut`. Unless it is given `runs`, a GPU gets the nodes whose states it would keep."""
        if runs is None and self._pipeline.is_gpu:
            runs = self._shards[ntype].list_host_shards()
        return self._budget.cut(ntype, node_bytes, edge_bytes, reach, runs, list_bytes)

    def prepare_sources(self, state: State, ntype: str, level: int) -> State:
        """Returns the state in a form that the nodes of this level of the `Coverage` can read along their edges."""
        if isinstance(state, ShardedRows):
            return state
        is_mostly_read = self._pipeline.is_gpu and self._coverage.nodes(level + 1, ntype) is None
        kept = self._allocate(ntype, state.shape, to_dtype(state.element)) if is_mostly_read else None
        if kept is None:
            return self._halo.cache_halo(state, ntype, level)
        for run in kept.shards.iterate_ranges(max(1, self._budget.host_bytes // _ADDRESS_BYTES)):
            nodes = np.arange(run.nodes.start, run.nodes.stop)
            self._pipeline.read_rows(self._halo.local_graph, state, nodes, out=kept.rows[run.rows])
        return kept

    def keep(
        self,
        ntype: str,
        shape: Sequence[int],
        results: Iterator[tuple[np.ndarray, Tensor | None]],
        host_room: int = 0,
        on_host: bool = False,
    ) -> State:
        """Stores what `run` yields: on the GPUs if it fits and need not be `on_host`, or else as a scratch column.

        Such a column stays in memory if it is within `host_room` bytes.
        """
        computed = ((nodes, rows) for nodes, rows in results if rows is not None)
        kept = None if on_host else self._allocate(ntype, shape, torch.float32)
        if kept is not None:
            for nodes, rows in computed:
                kept.rows.index_copy_(0, self._pipeline.move(kept.shards.locate(nodes)[1]), rows.float())
            return kept
        scratch = ScratchColumn(self._graph, self._graph.manifest.node_type(ntype).bounds, shape, room=host_room)
        self._warn_if_beyond_memory(scratch.num_bytes)
        for nodes, values in self._pipeline.copy_to_host(computed):
            scratch.scatter(nodes, values)
        return scratch.finish()

    def _warn_if_beyond_memory(self, size: int) -> None:
        """The next pass reads a state's rows at random, which is quick only from the page cache."""
        available = psutil.virtual_memory().available
        if size > available and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"a layer's states take {format_bytes(size)} on this host, which has {format_bytes(available)} of "
                "memory to spare, so reading them may take hours; use more hosts, or a smaller model.hidden"
            )

    def _allocate(self, ntype: str, shape: Sequence[int], dtype: torch.dtype) -> ShardedRows | None:
        """Returns an empty state on the GPUs, or None if any of them lacks room beside the states that are alive."""
        if not self._pipeline.is_gpu:
            return None
        shards = self._shards[ntype]
        held_bytes = sum(state.rows.nbytes for state in self._on_device)
        new_bytes = shards.num_rows * math.prod(shape) * dtype.itemsize
        if self._channel.any(held_bytes + new_bytes > self._budget.state_room):
            return None
        state = ShardedRows(shards, torch.empty(shards.num_rows, *shape, dtype=dtype, device=self._pipeline.device))
        self._on_device.add(state)
        return state

    def probe(self, reads: ChunkReads, compute: Callable[[ChunkInputs], _Result]) -> _Result:
        """Returns `compute` of a chunk that has no nodes."""
        return compute(self._receive(reads, self._load(reads, EMPTY)))

    def run(
        self,
        reads: ChunkReads,
        chunks: list[Chunk],
        wanted: np.ndarray | None,
        compute: Callable[[ChunkInputs], _Result],
    ) -> Iterator[tuple[np.ndarray, _Result | None]]:
        """Yields each chunk's `wanted` nodes, and `compute` of their inputs, or None if there are no such nodes."""
        channel = self._channel
        states = [*reads.sources.values(), *reads.destinations.values()]
        asks_other_gpus = channel.size > 1 and any(isinstance(state, ShardedRows) for state in states)
        asks_other_hosts = len(reads.fanouts) > 1 and self._graph.is_multi_host
        if reads.walk_edge_bytes:
            for chunk in chunks:
                nodes = chunk.nodes(wanted)
                yield nodes, self._run_over_walks(reads, nodes, asks_other_gpus or asks_other_hosts, compute)
            return
        splits_hubs = reads.can_split_hubs and len(reads.fanouts) == 1
        is_hub = [splits_hubs and chunk.piece > 0 and len(chunk.nodes(wanted)) > 0 for chunk in chunks]
        has_rounds = [False] * len(chunks)
        if asks_other_gpus and splits_hubs:
            has_rounds = channel.sum(torch.tensor(is_hub, dtype=torch.int32)).bool().tolist()

        def load(turn: int) -> tuple[np.ndarray, ChunkInputs | None]:
            nodes = chunks[turn].nodes(wanted)
            if is_hub[turn]:  # Its edges are loaded later, a piece at a time.
                return nodes, self._load(replace(reads, fanouts=(), sources={}), nodes)
            must_load = len(nodes) or asks_other_gpus or asks_other_hosts  # An idle rank still answers the others.
            return nodes, self._load(reads, nodes) if must_load else None

        def run_turn(turn: int, nodes: np.ndarray, loaded: ChunkInputs | None) -> tuple[np.ndarray, _Result | None]:
            if loaded is None:
                return nodes, None
            if is_hub[turn] or has_rounds[turn]:
                max_edges = chunks[turn].piece if is_hub[turn] else 0
                return nodes, self._run_in_rounds(reads, nodes, loaded, max_edges, has_rounds[turn], compute)
            inputs = self._receive(reads, loaded)
            return nodes, compute(inputs) if len(nodes) else None

        turns = range(len(chunks))
        all_loaded = self._pipeline.load_ahead(load, turns, is_collective=asks_other_hosts)
        try:
            for turn in turns:
                yield run_turn(turn, *next(all_loaded))
        finally:
            all_loaded.close()

    def _run_in_rounds(
        self,
        reads: ChunkReads,
        nodes: np.ndarray,
        loaded: ChunkInputs,
        max_edges: int,
        is_collective: bool,
        compute: Callable[[ChunkInputs], _Result],
    ) -> _Result | None:
        """Takes a turn in which some rank has a hub. This one has, if it is given the `max_edges` of a piece.

        A hub reads its sources in many rounds. If those are collective, each rank answers until all are done.
        """
        destinations = self._gather(reads.destinations, loaded.destinations)
        source_reads = replace(reads, destinations={})

        def receive_sources(piece: ChunkInputs) -> ChunkInputs:
            if is_collective:
                self._channel.any(True)
            return ChunkInputs(piece.blocks, self._gather(reads.sources, piece.sources), destinations)

        def compute_piece(edge_filter: EdgeFilter) -> _Result:
            return compute(receive_sources(self._load(source_reads, nodes, edge_filter)))

        if max_edges:
            result: _Result | None = self._halo.compute_hub(reads.ntype, nodes, max_edges, compute_piece)
        else:
            inputs = receive_sources(loaded)
            result = compute(inputs) if len(nodes) else None
        while is_collective and self._channel.any(False):
            self._receive(source_reads, self._load(source_reads, EMPTY))
        return result

    def _run_over_walks(
        self, reads: ChunkReads, nodes: np.ndarray, is_collective: bool, compute: Callable[[ChunkInputs], _Result]
    ) -> _Result | None:
        """Computes a chunk from pieces of its two hops. If reading is collective, all ranks take as many pieces."""
        if not (len(nodes) or is_collective):
            return None
        cutter = WalkCutter(self._halo.graph, reads.ntype, nodes, reads.fanouts, reads.needs)
        max_edges = max(MIN_PIECE_EDGES, self._budget.count_nodes(reads.walk_edge_bytes, reach=2))
        pieces = cutter.list_pieces(max_edges, is_collective)

        def compute_piece(index: int) -> _Result:
            blocks, sources = cutter.build_blocks(pieces[index])
            loaded = self._read_states(reads, nodes, self._pipeline.move_blocks(blocks), sources)
            return compute(self._receive(reads, loaded))

        repeating = {index for index, piece in enumerate(pieces) if piece.outer[0]}
        result = reduce_over_edge_chunks(len(pieces), compute_piece, repeating) if pieces[1:] else compute_piece(0)
        return result if len(nodes) else None

    def _load(self, reads: ChunkReads, nodes: np.ndarray, edge_filter: EdgeFilter | None = None) -> ChunkInputs:
        """Builds a chunk's blocks, and reads the host's states. In place of the GPUs' rows, it has requests for them.

        It is collective only for several hops on several hosts, and otherwise may run on any thread.
        """
        halo = self._halo
        has_host_state = any(isinstance(state, Column) for state in reads.sources.values())
        blocks, sources = halo.build_blocks(
            reads.ntype, nodes, reads.fanouts, reads.needs, self._pipeline, has_host_state, edge_filter, reads.prunes
        )
        return self._read_states(reads, nodes, blocks, sources)

    def _read_states(self, reads: ChunkReads, nodes: np.ndarray, blocks: list[Graph], sources: Sources) -> ChunkInputs:
        halo = self._halo
        graph = halo.graph if len(reads.fanouts) > 1 else halo.local_graph
        has_own_nodes = reads.follows_shards or all(len(host) == 1 for host in graph.ranks.hosts)
        source_rows: dict[str, Any] = {}
        for ntype, state in reads.sources.items():
            if ntype not in sources:  # A block may leave out the types that it cannot reach.
                continue
            if isinstance(state, ShardedRows):
                source_rows[ntype] = self._request(state, sources[ntype], has_own_nodes and not reads.fanouts)
            else:
                source_rows[ntype] = self._read(graph, state, sources[ntype], reads.needs.in_place)
        destination_rows = {}
        request = None
        for key, state in reads.destinations.items():
            if isinstance(state, ShardedRows):
                destination_rows[key] = request = request or self._request(state, nodes, has_own_nodes)
            else:
                destination_rows[key] = self._read(halo.local_graph, state, nodes, in_place=False)
        return ChunkInputs(blocks, source_rows, destination_rows)

    def _request(self, state: ShardedRows, nodes: np.ndarray | Tensor, is_local: bool) -> RowRequest:
        request = RowRequest.of(state.shards, nodes, is_local)
        places = None if request.places is None else self._pipeline.move(request.places)
        return RowRequest(self._pipeline.move(request.rows), request.counts, places)

    def _read(self, graph: ShardedGraph, column: Column, nodes: np.ndarray, in_place: bool) -> Any:
        return graph.fetch(column, nodes, self._channel) if in_place else self._pipeline.read_rows(graph, column, nodes)

    def _receive(self, reads: ChunkReads, loaded: ChunkInputs) -> ChunkInputs:
        destinations = self._gather(reads.destinations, loaded.destinations)
        return ChunkInputs(loaded.blocks, self._gather(reads.sources, loaded.sources), destinations)

    def _gather(self, states: Mapping[Any, State], loaded: dict[Any, Any]) -> dict[Any, Any]:
        """Replaces the requests by their rows, and widens half floats. Collective, if there are requests."""
        routes: dict[int, RowRoute] = {}
        gathered = {}
        for key, rows in loaded.items():
            state = states[key]
            if isinstance(state, ShardedRows):
                if id(rows) not in routes:
                    routes[id(rows)] = RowRoute(rows, self._channel, self._pipeline.device)
                rows = routes[id(rows)].gather(state.rows)
            gathered[key] = rows.float() if isinstance(rows, Tensor) else rows
        return gathered
