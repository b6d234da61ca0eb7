"""A run's model and head as one function from plain tensors to plain tensors, which is what gets traced."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from launch.export.ports import Port, list_inputs, list_outputs, list_target_relations
from launch.export.saved import SavedModel
from launch.models.scaling import find_table_scaler
from launch.tasks.heads import LabelHead
from launch.tasks.objectives import Numbers
from partition.store.manifest import EXPANDER, Relation
from sampling.batch import Batch, Pairs
from sampling.data.shards import EMPTY
from unified import Graph
from unified.graph.adjacency import Adjacency

_Given = Mapping[tuple[str, tuple[str, ...]], Tensor]
"""The inputs, by the role and the table of their ports."""


class ExportedModel(nn.Module):
    """Takes a tensor for each of `inputs`, and returns one for each of `outputs`.

    For an `id` it takes the row of the `LearnedTable`. The file looks the user's id up first.
    """

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        self.saved = saved
        self.inputs = list_inputs(saved)
        self.outputs = list_outputs(saved)
        self.model = saved.model
        self.head = saved.head
        self.table_scalers = saved.table_scalers
        self.learned = nn.ModuleList(nn.Embedding.from_pretrained(table.rows) for table in saved.learned.values())
        self.eval()

    def find_scaler(self, port: Port) -> nn.Module | None:
        """Returns the scaler of an input's features, if it has one."""
        if port.features is None:
            return None
        if port.role != "x":
            role = "graphs" if port.role == "graph_attr" else "edges"
            return find_table_scaler(role, port.features, self.table_scalers)
        scalers = dict(zip(self.model.schema.node_types, self.model.scalers, strict=False))
        return scalers.get(port.table[0])

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = {}
        for port, tensor in zip(self.inputs, tensors, strict=True):
            scaler = None if port.role == "x" else self.find_scaler(port)  # The model scales its nodes' features.
            given[port.role, port.table] = tensor if scaler is None else scaler(tensor)
        features = {ntype: self._join_features(given, ntype) for ntype in self.model.schema.node_types}
        embedded = self.model.embed(self._build_graph(given, features), features)
        embeddings: dict[tuple[str, ...], Tensor] = {(): embedded}
        if isinstance(embedded, dict):
            embeddings = {(ntype,): embedded[ntype] for ntype in features}
        return tuple(
            embeddings[port.table] if port.role == "embedding" else self._compute_logits(given, embeddings, port.table)
            for port in self.outputs
        )

    def _join_features(self, given: _Given, ntype: str) -> Tensor:
        """Returns a type's features, followed by any learnable embeddings."""
        parts = [given["x", (ntype,)]] if ("x", (ntype,)) in given else []
        if ntype in self.saved.learned:
            table = self.learned[list(self.saved.learned).index(ntype)]
            parts.append(table(given["id", (ntype,)]))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _build_graph(self, given: _Given, features: Mapping[str, Tensor]) -> Graph:
        counts = {ntype: rows.shape[0] for ntype, rows in features.items()}
        relations = {
            relation.key: self._build_edges(given, relation, counts)
            for relation in self.saved.manifest.relations
            if relation.name != EXPANDER or ("edge_index", relation.key) in given
        }
        by_role = {role: tensor for (role, _), tensor in given.items()}  # At most one node type has these two.
        graph = Graph.of(counts, relations, by_role.get("pos"))
        return replace(graph, undirected=self.saved.manifest.undirected, known_labels=by_role.get("known_labels"))

    def _build_edges(self, given: _Given, relation: Relation, counts: Mapping[str, int]) -> Adjacency:
        key = (relation.dst_type, relation.reverse_of, relation.src_type) if relation.reverse_of else relation.key
        if ("edge_index", key) in given:
            index = given["edge_index", key]
            src = _check_positions(index[0], counts[key[0]])
            dst = _check_positions(index[1], counts[key[2]])
            weight = given.get(("edge_weight", key))
            feat = given.get(("edge_attr", key))
        else:  # It carried no messages in training.
            src = dst = torch.zeros(0, dtype=torch.long)
            weight = torch.zeros(0) if "weight" in relation.columns else None
            feat = torch.zeros(0, relation.features.width) if relation.features else None
        if relation.reverse_of:
            src, dst = dst, src
        return Adjacency.of(src, dst, counts[relation.src_type], counts[relation.dst_type], weight=weight, feat=feat)

    def _compute_logits(
        self, given: _Given, embeddings: Mapping[tuple[str, ...], Tensor], table: tuple[str, ...]
    ) -> Tensor:
        """Returns the head's outputs for the nodes of a type, the pairs of a relation, or the graph."""
        if self.saved.task.level == "edge":
            rows = self._decode_pairs(given, embeddings, table)
        else:
            rows = self.model.readout(embeddings[table])
            if isinstance(self.head, LabelHead):
                examples = torch.arange(rows.shape[0])
                batch = Batch(EMPTY, {}, targets=examples, example_features=given.get(("graph_attr", ())))
                rows = self.head.decode(rows, batch)
        if not isinstance(self.head, LabelHead):
            return rows
        objective = self.head.objective
        if not isinstance(objective, Numbers):
            return rows if objective.calibration is None else objective.calibration(rows)
        numbers = rows.double() * objective.deviation + objective.mean
        return numbers if self.head.baseline is None else numbers + self.head.baseline(self._sum_features(given))

    def _decode_pairs(
        self, given: _Given, embeddings: Mapping[tuple[str, ...], Tensor], key: tuple[str, ...]
    ) -> Tensor:
        pairs = given["pairs", key]
        src_rows = embeddings[key[0],]
        dst_rows = embeddings[key[2],]
        src = _check_positions(pairs[0], src_rows.shape[0])
        dst = _check_positions(pairs[1], dst_rows.shape[0])
        target_keys: list[tuple[str, ...]] = [relation.key for relation in list_target_relations(self.saved)]
        number = target_keys.index(key)
        relations = torch.full_like(src, number)
        if not isinstance(self.head, LabelHead):
            return self.head.get_submodule("decoder")(src_rows[src], dst_rows[dst], relations)
        ends = torch.stack([src, dst + src_rows.shape[0]])
        batch = Batch(EMPTY, {}, pairs=[Pairs(relations, ends)], example_features=given.get(("pair_attr", key)))
        return self.head.decode(torch.cat([src_rows, dst_rows]), batch)

    def _sum_features(self, given: _Given) -> Tensor:
        """Returns the graph's row of `Batch.feature_sums`."""
        columns = []
        for nodes in self.saved.manifest.node_types:
            x = given["x", (nodes.name,)].double()
            columns.append(torch.ones_like(x[:, :1]).sum(0))
            if nodes.features:
                columns.append(x.sum(0))
        return torch.cat(columns)[None]


def _check_positions(positions: Tensor, count: int) -> Tensor:
    """Returns them as they are, by a gather that fails for any outside the nodes. ONNX would count -1 from the end."""
    return torch.arange(count).index_select(0, torch.where(positions < 0, count - positions, positions))
