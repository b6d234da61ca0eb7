"""Fits a model to a store: what it is built from, and what it asks of the sampler."""

import importlib
import os
import sys

import torch

from launch.errors import ConfigError
from partition.manifest import EXPANDER, Features, Manifest
from sampling.batch import Needs
from unified import Model, ModelConfig, Schema, UnifiedLayer, ops


def load_plugins(modules: list[str]) -> None:
    """Imports the user's modules, which register fillings. They may lie in the working directory."""
    if modules and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise ConfigError(f"plugins: cannot import {module!r} ({error})") from error


def features_of(manifest: Manifest) -> dict[str, Features]:
    if bare := [nodes.name for nodes in manifest.node_types if nodes.features is None]:
        raise ConfigError(f"{bare[0]!r} has no features; set data.nodes.{bare[0]}.features and partition again")
    return {nodes.name: nodes.features for nodes in manifest.node_types if nodes.features}


def relations_of(manifest: Manifest, model: Model) -> dict[str, Features | None]:
    read = "edge_features" in model.layers[0].needs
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


def build_model(config: ModelConfig, manifest: Manifest, outputs: int) -> Model:
    widths = {name: features.width for name, features in features_of(manifest).items()}
    model, name = Model(config, widths, outputs, schema_of(manifest)), config.name or "this model"
    if not model.on_blocks:
        raise ConfigError(f"{name} works on whole small graphs, which the Python API gives it; jobs feed it blocks")
    if manifest.graphs and model.global_support:
        raise ConfigError(f"{name} sums over a whole graph, and the batches of a job would mix the graphs of this set")
    if "out_edges" in model.layers[0].needs and manifest.directed and not manifest.has_reverses:
        raise ConfigError(f"{name} reads out-edges too; partition this directed graph with data.reverse=true")
    return model


def needs_of(layer: UnifiedLayer, in_place: bool, device: torch.device, global_support: bool = False) -> Needs:
    return Needs(
        in_place=in_place and ops.reads_in_place(device),
        source_degrees="source_degrees" in layer.needs,
        positions="positions" in layer.needs,
        global_support=global_support,
        edge_data=("weight", "feat") if "edge_features" in layer.needs else ("weight",),
    )
