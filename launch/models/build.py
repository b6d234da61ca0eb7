"""Fits a model to a store: what it is built from, and what it asks of the sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import nn

from launch.errors import ConfigError
from launch.models.layouts import build_node_layouts
from launch.tasks import Task
from partition.store.manifest import EXPANDER, Features, Manifest
from sampling.data.column import Column
from sampling.data.scratch import join_columns
from sampling.data.shards import ShardedGraph
from sampling.data.time_inputs import TimeInputs
from sampling.neighbors.needs import Needs
from sampling.samplers import SAMPLERS, Demands, SamplerConfig
from unified import Graph, Model, ModelConfig, Schema, UnifiedLayer, ops

TypeChoice = bool | Sequence[str]
"""The key `learnable.with_features`: all the node types, none, or some."""


def get_node_features(manifest: Manifest) -> dict[str, Features | None]:
    """Returns how each node type's features are encoded, or None for a type that has none."""
    return {nodes.name: nodes.features for nodes in manifest.node_types}


def get_edge_features(manifest: Manifest, needs: Needs) -> dict[str, Features | None]:
    """Returns how each relation's features are encoded, or None where it has none or the model reads none."""
    is_read = "feat" in needs.edge_data
    return {"__".join(relation.key): relation.features if is_read else None for relation in manifest.relations}


def list_learnable_types(manifest: Manifest, learnable_width: int = 1, with_features: TypeChoice = False) -> list[str]:
    """Returns the node types that get learnable embeddings. A set of graphs gets none: new graphs would lack them."""
    names = [nodes.name for nodes in manifest.node_types]
    chosen = names if with_features is True else list(with_features or [])
    if chosen and (manifest.graphs or not learnable_width):
        cause = "the nodes of a set of graphs get none" if manifest.graphs else "learnable.width is 0"
        raise ConfigError(f"learnable.with_features asks for learnable embeddings, and {cause}")
    if unknown := [name for name in chosen if name not in names]:
        raise ConfigError(f"learnable.with_features names {unknown[0]!r}, but the node types are {', '.join(names)}")
    if manifest.graphs or not learnable_width:
        return []
    return [nodes.name for nodes in manifest.node_types if nodes.features is None or nodes.name in chosen]


def input_widths(manifest: Manifest, learnable_width: int, with_features: TypeChoice = False) -> dict[str, int]:
    """Returns the width of each node type's input: its features and then its learnable embeddings, or the feature 1."""
    widths = {nodes.name: nodes.features.width if nodes.features else 0 for nodes in manifest.node_types}
    for ntype in list_learnable_types(manifest, learnable_width, with_features):
        widths[ntype] += learnable_width
    return {ntype: width or 1 for ntype, width in widths.items()}


def add_embedding_columns(
    graph: ShardedGraph, features: Mapping[str, Column], embeddings: Mapping[str, Column]
) -> dict[str, Column]:
    """Returns the model's inputs for a pass over the graph, with any embeddings after the features. Collective."""
    columns = dict(features)
    for ntype, column in embeddings.items():
        columns[ntype] = join_columns(graph, features[ntype], column) if ntype in features else column
    return columns


def stored_features(graph: ShardedGraph, learnable_width: int = 1) -> dict[str, Column]:
    """Returns the inputs of all types but the learnable ones. Any other featureless node's input is 1."""
    columns = {}
    one = np.ones(1, np.float32)
    for nodes in graph.manifest.node_types:
        if nodes.features:
            columns[nodes.name] = graph.node_column(nodes.name, "feat")
        elif nodes.name not in list_learnable_types(graph.manifest, learnable_width):
            pieces = {part: np.broadcast_to(one, (np.diff(nodes.bounds)[part], 1)) for part in graph.parts}
            columns[nodes.name] = Column(nodes.bounds, pieces, one.shape, one.dtype)
    return columns


def build_schema(manifest: Manifest, time_inputs: TimeInputs | None = None) -> Schema:
    """Returns what a layer must know of the store. Edges have a width only if all relations agree on it."""
    edge_widths = {
        relation.features.width if relation.features else int("weight" in relation.columns)
        for relation in manifest.relations
        if relation.name != EXPANDER
    }
    time_widths: tuple[int, ...] = ()
    if time_inputs:
        time_widths = tuple(time_inputs.node_width(manifest, index) for index in range(len(manifest.node_types)))
        edge_widths = {time_inputs.edge_width}
    return Schema(
        tuple(nodes.name for nodes in manifest.node_types),
        tuple(relation.key for relation in manifest.relations),
        edge_width=edge_widths.pop() if len(edge_widths) == 1 else 0,
        dimensions=manifest.node_types[0].dimensions if len(manifest.node_types) == 1 else 0,
        time_widths=time_widths,
        edge_recency=time_inputs.edge_recency if time_inputs else None,
    )


def choose_model(config: ModelConfig, manifest: Manifest) -> ModelConfig:
    """Returns the model's config as it applies to this store, which may have several node types or relations."""
    return config.for_schema(build_schema(manifest))


def is_plain_model(module: nn.Module) -> TypeGuard[Model]:
    """Returns whether the module is a `Model` that computes just what its layers declare."""
    return isinstance(module, Model) and type(module).forward is Model.forward


def call_model(model: Any, blocks: list[Graph], features: Mapping[str, Any], embed: bool = False) -> Any:
    """Calls a model or the user's module. With `embed` it must be a `Model`, which then leaves out its readout."""
    inputs = dict(features) if len(features) > 1 else next(iter(features.values()))
    return model.embed(blocks, inputs) if embed else model(blocks, inputs)


def build_model(
    config: ModelConfig,
    manifest: Manifest,
    num_outputs: int | None,
    learnable_width: int,
    time_inputs: TimeInputs | None = None,
    with_features: TypeChoice = False,
    labels: tuple[str, int] | None = None,
) -> Model:
    """Builds the model for a store, or says what the store lacks. With no `num_outputs` it has no readout.

    `labels` has the node type and the number of classes of any labels that are inputs.
    """
    widths = input_widths(manifest, learnable_width, with_features)
    schema = build_schema(manifest, time_inputs)
    if labels:
        schema = replace(schema, labelled_type=labels[0], num_classes=labels[1])
    model = Model(choose_model(config, manifest), widths, num_outputs, schema, build_node_layouts(manifest))
    if "out_edges" in model.needs and model.on_blocks and manifest.directed and not manifest.has_reverses:
        name = config.name or "this model"
        raise ConfigError(f"{name} reads out-edges too; partition this directed graph with data.reverse=true")
    if "out_degrees" in model.needs:
        for index, relation in enumerate(manifest.relations):
            if manifest.transpose_of(index) is None:
                raise ConfigError(
                    f"{config.name or 'this model'} reads the out-degrees of {relation.name!r}; "
                    "partition this directed graph with data.reverse=true"
                )
    return model


def derive_needs(
    layer: UnifiedLayer | Model, in_place: bool, device: torch.device, global_support: bool = False
) -> Needs:
    """Returns what the blocks must carry for this layer or model.

    With `in_place`, and where the device's kernels can, rows are read from the store and not copied. A domain that
    lifts the graph always takes the edges' features.
    """
    return Needs(
        in_place=in_place and ops.reads_in_place(device),
        source_degrees="source_degrees" in layer.needs,
        out_degrees="out_degrees" in layer.needs,
        positions="positions" in layer.needs,
        labelled_type=layer.schema.labelled_type if isinstance(layer, Model) and layer.label_embedding else None,
        global_support=global_support,
        edge_data=("weight", "feat") if "edge_features" in layer.needs or layer.domain.lifts else ("weight",),
    )


@dataclass(frozen=True)
class ModelTraits:
    """All that the choice of a sampler knows of a model."""

    name: str
    hops: list[int]
    """How many hops each layer, or each set of towers, reads, from the seeds outwards."""
    needs: Needs
    needs_whole_graphs: bool = False
    """Whether it cannot run on sampled blocks."""
    updates_edges: bool = False
    """Its edges have states, which is one reason for that."""
    has_hop_features: bool = False
    """Whether its propagation has no weights, so that it can be applied to the features once, before training."""
    is_declared: bool = False
    """It is a `Model`, whose layers say what they need, and which can therefore be run a layer at a time."""

    @classmethod
    def of(
        cls, module: nn.Module, sampler: SamplerConfig, layers: int, manifest: Manifest, device: torch.device
    ) -> "ModelTraits":
        """`sampler` and `layers` tell the depth of a module that is not a `Model`."""
        if is_plain_model(module):
            return cls.of_model(module, manifest, device)
        if any(getattr(part, "global_support", False) is True for part in module.modules()):
            raise ConfigError(
                f"{type(module).__name__} holds a layer that sums over the whole graph, and a module of your own is "
                "run on one chunk of nodes at a time, so its outputs would depend on infer.memory; pass a "
                "unified.Model itself, or name the model in the config"
            )
        return cls.of_undeclared(sampler, layers, manifest)

    @classmethod
    def of_model(cls, model: Model, manifest: Manifest, device: torch.device) -> "ModelTraits":
        is_float32 = all(features and features.dtype == "float32" for features in get_node_features(manifest).values())
        return cls(
            name=model.config.name or "this model",
            hops=model.hops[::-1],
            needs=derive_needs(model, model.reads_in_place and is_float32, device, model.global_support),
            needs_whole_graphs=not model.on_blocks or (manifest.graphs is not None and model.global_support),
            updates_edges=any(layer.edge_state_width for layer in model.layers),
            has_hop_features=model.has_hop_features and not list_learnable_types(manifest),
            is_declared=True,
        )

    @classmethod
    def of_undeclared(cls, sampler: SamplerConfig, layers: int, manifest: Manifest) -> "ModelTraits":
        """The user's own module declares nothing, and so is given everything. It takes a block for each fanout."""
        if sampler.fanouts and (sampler.name is None or SAMPLERS[sampler.name].has_fanout_per_hop):
            layers = len(sampler.fanouts)
        needs = Needs(
            source_degrees=True, positions=build_schema(manifest).dimensions > 0, edge_data=("weight", "feat")
        )
        return cls("the module", [1] * layers, needs)

    def with_time(self, recent: bool, time_inputs: TimeInputs | None) -> "ModelTraits":
        """Returns the traits of the same model in a run with these settings."""
        return replace(self, needs=replace(self.needs, most_recent=recent, time_inputs=time_inputs))

    def with_joined_embeddings(self) -> "ModelTraits":
        """Returns the traits of the same model where embeddings follow the features, which are therefore copied."""
        return replace(self, needs=self.needs.copied(), has_hop_features=False)

    def demands(self, task: Task) -> Demands:
        """Returns what a sampler must know of this model and this task."""
        return Demands(
            model=self.name,
            task=task.name,
            hops=self.hops,
            needs=self.needs.copied() if task.corrupts_inputs else self.needs,
            level=task.level,
            removes_examples=task.removes_examples,
            whole_graphs=self.needs_whole_graphs,
            updates_edges=self.updates_edges,
            has_hop_features=self.has_hop_features and not task.corrupts_inputs,
        )
