"""A trained model that is ready for requests, and one request's own view of the graph."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

from launch.errors import ConfigError
from launch.inference.live.additions import AdditionsReader, NewEdge, NewNode
from launch.inference.live.kept_states import KeptStates
from launch.inference.live.starts import start_from_neighbors
from launch.inference.live.work import MeteredEdgeSampler, WorkMeter
from launch.inference.trained import TrainedModel
from launch.models.build import call_model
from launch.models.scaling import with_scaled_features
from partition.errors import DataError
from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.extension import ViewExtender, append_rows
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.data.times import latest_visible, ordered_times
from sampling.data.views import HistoryOptions
from sampling.kernels import relabel
from sampling.neighbors.blocks import BlockSampler
from sampling.samplers.base import fanouts_by_block
from unified import Model

_TIMED_NODES_AT_ONCE = 64
_EXAMPLE_NEIGHBORS = 8


class LiveModel:
    """Building it takes a pass over the graph, which must all be on this host. Requests then take no collective."""

    def __init__(self, trained: TrainedModel, max_work: int, learnable_types: Sequence[str]) -> None:
        """`learnable_types` are the node types whose inputs end in a learnable embedding."""
        if trained.traits.needs_whole_graphs or trained.task.level == "graph":
            raise ConfigError(
                f"{trained.traits.name} runs on whole graphs here; build a store that has the new graph, with "
                "data.like, and pass it to `ugnn infer` as `store`"
            )
        assert isinstance(trained.model, Model)
        self.trained = trained
        self.max_work = max_work
        self.learnable_types = learnable_types
        self.ntypes = trained.graph.ntypes
        self.timed_types = trained.visibility.types_with_own_times
        edge_data = trained.traits.needs.edge_data
        is_timed = trained.needs_times or bool(self.timed_types)
        self.reader = AdditionsReader(trained, is_timed)
        self.extender = ViewExtender(trained.graph, edge_data)
        self.end: int | None = None
        """The store's last ordered time, if the model sees a graph only as of some time."""
        if is_timed:
            timed_view, self.end = trained.find_final_view()
            if self.end is None:
                timed_view = with_scaled_features(trained.visibility.build_view(timed=True), trained.table_scalers)
            history = HistoryOptions(trained.meta.time_inputs) if trained.needs_times else None
            self.timed_extender = ViewExtender(timed_view, edge_data, timed=True, history=history)
        if not trained.needs_times and set(self.ntypes) - set(self.timed_types):
            memory = trained.infer_config.memory
            arguments = (trained.model, trained.graph, trained.features, memory, trained.device)
            self.kept_states = KeptStates(*arguments, fanouts=trained.fanouts)
            self.kept_states.keep_all()

    def rehearse(self) -> "LiveRequest | None":
        """Answers a made-up request, so that no real one waits for an import or for a kernel to be loaded."""
        graph = self.trained.graph
        ids = {}
        for stored in graph.manifest.node_types:
            rows = np.arange(min(stored.count, _EXAMPLE_NEIGHBORS))
            ids[stored.name] = list(map(str, graph.user_ids(graph.nodes(stored.name), rows).to_pylist()))
        for highest in (0, 1 << 30):  # It has a kernel for each range of numbers, and each of their types.
            relabel(np.array([0, highest]), np.zeros(1, np.int32))
        with suppress(DataError):  # It may be past a limit, or hold what the store takes for no value.
            nodes, edges = self.reader.make_example(ids)
            request = LiveRequest(self, nodes, edges)
            for node in nodes:
                numbers = request.find_nodes(node.ntype, [node.id])
                embeddings = request.embed(node.ntype, numbers, np.zeros(1, bool))[1]
                if graph.nodes(node.ntype) in self.trained.task.tables(graph.manifest):
                    self.predict(embeddings)
            return request
        return None

    @torch.no_grad()
    def predict(self, embeddings: np.ndarray) -> pa.Table:
        """Returns the columns that `ugnn infer` writes beside these embeddings of the task's nodes."""
        outputs = self.trained.readout(torch.from_numpy(embeddings))
        return self.trained.with_predictions({}, outputs, Batch(np.arange(len(embeddings)), {}))


class LiveRequest:
    """The stored graph with one request's nodes and edges. It shares nothing that it changes."""

    def __init__(self, model: LiveModel, nodes: Sequence[NewNode], edges: Sequence[NewEdge]) -> None:
        self._model = model
        self.meter = WorkMeter(model.max_work)
        self.additions, self.all_edges = model.reader.read(nodes, edges)
        """`all_edges` has, by relation, the new edges that carry no messages too."""

    def find_nodes(self, ntype: str, ids: Sequence[str]) -> np.ndarray:
        """Returns the number of each stored or new node, or -1 for an id that is neither."""
        return self._model.reader.find_nodes(ntype, ids, self.additions.ids)

    @cached_property
    def timed_graph(self) -> ShardedGraph:
        return self._model.timed_extender.extend(self.additions, self.meter.count)

    @cached_property
    def _graph(self) -> ShardedGraph:
        return self._model.extender.extend(self.additions, self.meter.count)

    @cached_property
    def end(self) -> int:
        """The last ordered time of the store and of the request."""
        assert self._model.end is not None
        tables = [*self.additions.nodes.values(), *self.all_edges.values()]
        graph = self._model.trained.graph
        times = [ordered_times(graph, columns["time"]) for columns in tables if "time" in columns]
        return int(np.concatenate([EMPTY, *times]).max(initial=self._model.end))

    @cached_property
    def _features(self) -> Mapping[str, Column]:
        """The model's inputs: a node's features and then any learnable embedding, or else the feature 1."""
        model = self._model
        features = dict(model.trained.features)
        for ntype, columns in self.additions.nodes.items():
            rows = np.ones((len(self.additions.ids[ntype]), *features[ntype].shape), np.float32)
            if ntype in model.learnable_types:
                rows = start_from_neighbors(model.trained.graph, self.additions, ntype, features[ntype], self.meter)
            if "feat" in columns:
                rows[:, : columns["feat"].shape[1]] = columns["feat"]
            features[ntype] = append_rows(features[ntype], rows)
        return features

    def embed(self, ntype: str, nodes: np.ndarray, is_at_hand: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns which of some sorted nodes were computed, and their embeddings.

        Those whose stored embeddings are at hand are left out, where the request is known not to change them.
        """
        model = self._model
        if ntype not in model.timed_types and not model.trained.needs_times:
            arguments = (self._graph, self.additions, self._features, ntype, nodes, is_at_hand, self.meter)
            return model.kept_states.embed(*arguments)
        is_computed = ~is_at_hand | bool(self.additions.nodes or self.all_edges)
        computed = nodes[is_computed]
        chunks = [
            computed[start : start + _TIMED_NODES_AT_ONCE] for start in range(0, len(computed), _TIMED_NODES_AT_ONCE)
        ]
        rows = [self._embed_as_of_time(ntype, chunk) for chunk in chunks]
        return is_computed, np.concatenate([np.empty((0, model.trained.width), np.float32), *rows])

    @torch.no_grad()
    def _embed_as_of_time(self, ntype: str, nodes: np.ndarray) -> np.ndarray:
        """Each time has states of its own, so none is kept. This reads the nodes' receptive fields, as training did."""
        trained = self._model.trained
        graph = self.timed_graph
        if ntype in self._model.timed_types:
            times = latest_visible(graph, graph.node_column(ntype, "time").take(nodes), strictly=False)
        else:
            times = np.full(len(nodes), self.end)
        needs = trained.traits.needs
        self.meter.count(len(nodes))
        edge_sampler = MeteredEdgeSampler(graph, graph.ranks.main, data=needs.edge_data, meter=self.meter)
        fanouts = fanouts_by_block(trained.fanouts, trained.traits.hops)
        sampler = BlockSampler(edge_sampler, needs.copied())
        blocks, inputs = sampler.sample_temporal_blocks({ntype: nodes}, {ntype: times}, fanouts, key=0)
        features = {name: torch.from_numpy(self._features[name].take(inputs[name])).float() for name in graph.ntypes}
        outputs = call_model(trained.model, blocks, features, embed=True)
        return (outputs[ntype] if isinstance(outputs, Mapping) else outputs).float().numpy()
