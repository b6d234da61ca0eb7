"""Fits a model to a store: what it is built from, and what it asks of the sampler."""

from dataclasses import dataclass

import numpy as np
import torch

from launch.errors import ConfigError
from partition.manifest import EXPANDER, Features, Manifest
from sampling.batch import Needs
from sampling.column import Column
from sampling.config import SamplerConfig
from sampling.shards import ShardedGraph
from unified import Model, ModelConfig, Schema, UnifiedLayer, ops


def features_of(manifest: Manifest) -> dict[str, Features | None]:
    return {nodes.name: nodes.features for nodes in manifest.node_types}


def learnable_kinds(manifest: Manifest) -> list[str]:
    """The types whose nodes get learnable embeddings. In a set of graphs, new graphs would have none."""
    return [nodes.name for nodes in manifest.node_types if nodes.features is None and manifest.graphs is None]


def input_widths(manifest: Manifest, learnable: int) -> dict[str, int]:
    bare = 1 if manifest.graphs else learnable
    return {kind: features.width if features else bare for kind, features in features_of(manifest).items()}


def stored_features(graph: ShardedGraph) -> dict[str, Column]:
    """For every type but the learnable ones. In a set of graphs, a node without features has the feature 1."""
    columns, one = {}, np.ones(1, np.float32)
    for nodes in graph.manifest.node_types:
        if nodes.features:
            columns[nodes.name] = graph.node_column(nodes.name, "feat")
        elif graph.manifest.graphs:
            pieces = {part: np.broadcast_to(one, (np.diff(nodes.bounds)[part], 1)) for part in graph.parts}
            columns[nodes.name] = Column(nodes.bounds, pieces, one.shape, one.dtype)
    return columns


def relations_of(manifest: Manifest, needs: Needs) -> dict[str, Features | None]:
    read = "feat" in needs.edge_data
    return {"__".join(relation.key): relation.features if read else None for relation in manifest.relations}


def schema_of(manifest: Manifest) -> Schema:
    given = [relation for relation in manifest.relations if relation.name != EXPANDER]
    widths = {relation.features.width if relation.features else int("weight" in relation.columns) for relation in given}
    return Schema(
        tuple(nodes.name for nodes in manifest.node_types),
        tuple(relation.key for relation in manifest.relations),
        edge_width=widths.pop() if len(widths) == 1 else 0,
        dimensions=manifest.node_types[0].dimensions if len(manifest.node_types) == 1 else 0,
    )


def build_model(config: ModelConfig, manifest: Manifest, outputs: int | None, learnable: int) -> Model:
    model = Model(config, input_widths(manifest, learnable), outputs, schema_of(manifest))
    if "out_edges" in model.layers[0].needs and model.on_blocks and manifest.directed and not manifest.has_reverses:
        name = config.name or "this model"
        raise ConfigError(f"{name} reads out-edges too; partition this directed graph with data.reverse=true")
    return model


def needs_of(layer: UnifiedLayer, in_place: bool, device: torch.device, global_support: bool = False) -> Needs:
    """A lifting takes up the edges' features itself."""
    return Needs(
        in_place=in_place and ops.reads_in_place(device),
        source_degrees="source_degrees" in layer.needs,
        positions="positions" in layer.needs,
        global_support=global_support,
        edge_data=("weight", "feat") if "edge_features" in layer.needs or layer.domain.lifts else ("weight",),
    )


@dataclass(frozen=True)
class Traits:
    """All that the choice of a sampler knows of a model."""

    name: str
    hops: list[int]
    """Of each layer, from the seeds outwards."""
    needs: Needs
    whole: bool = False
    """It must be given whole graphs."""
    has_hop_features: bool = False

    @classmethod
    def of(cls, model: Model, manifest: Manifest, device: torch.device) -> "Traits":
        stored = all(found and found.dtype == "float32" for found in features_of(manifest).values())
        whole = not model.on_blocks or (manifest.graphs is not None and model.global_support)
        return cls(
            model.config.name or "this model",
            [layer.hops for layer in reversed(model.layers)],
            needs_of(model.layers[0], model.reads_in_place and stored, device, model.global_support),
            whole,
            model.has_hop_features and not learnable_kinds(manifest),
        )

    @classmethod
    def of_module(cls, sampler: SamplerConfig, layers: int, manifest: Manifest) -> "Traits":
        """The user's own module declares nothing, and so is given everything. It takes a block for each fanout."""
        hops = len(sampler.fanouts) if sampler.fanouts and sampler.name != "shadow" else layers
        needs = Needs(source_degrees=True, positions=schema_of(manifest).dimensions > 0, edge_data=("weight", "feat"))
        return cls("the module", [1] * hops, needs)
