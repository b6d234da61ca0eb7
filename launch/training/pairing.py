"""Chooses the sampler that suits a model, a task and a store, and refuses one that cannot work."""

from typing import get_args

from launch.errors import ConfigError
from launch.models import Traits
from launch.tasks.config import TaskConfig
from partition.manifest import Manifest
from sampling.config import DRAWING, SamplerConfig, SamplerName

_MOST_HOPS_TO_DRAW = 4  # Beyond these, even the least fanouts reach most of a graph.


def paired(config: SamplerConfig, traits: Traits, task: TaskConfig, manifest: Manifest) -> SamplerConfig:
    """With its name and its fanouts filled in."""
    suited = _suited(config, traits, task, manifest)
    config = config.model_copy(update={"name": config.name or suited})
    if obstacle := _obstacle(config, traits, task, manifest):
        other = config.model_copy(update={"name": suited})
        way_out = "leave that out" if _obstacle(other, traits, task, manifest) else f"use sampler.name={suited}"
        raise ConfigError(f"sampler.name={config.name} cannot work here: {obstacle}; {way_out}")
    if config.weighted and not any("weight" in relation.columns for relation in manifest.relations):
        raise ConfigError("sampler.weighted needs a `weight` column on the edges, and the store has none")
    if config.name not in DRAWING:
        return config
    config = config.model_copy(update={"fanouts": config.for_depth(sum(traits.hops))})
    config.by_relation(config.fanouts or [], manifest)
    return config


def suitable(traits: Traits, task: TaskConfig, manifest: Manifest) -> list[str]:
    return [name for name in get_args(SamplerName) if not _obstacle(SamplerConfig(name=name), traits, task, manifest)]


def _suited(config: SamplerConfig, traits: Traits, task: TaskConfig, manifest: Manifest) -> SamplerName:
    if traits.whole or task.level == "graph":
        return "graphs" if manifest.graphs else "full"
    if config.fanouts or config.relation_fanouts or config.weighted or config.temporal or task.level == "link":
        return "neighbor"
    if traits.has_hop_features:
        return "precomputed"
    clustered = len(manifest.node_types) == 1 and manifest.method != "hash" and task.level == "node"
    return "cluster" if clustered and sum(traits.hops) > _MOST_HOPS_TO_DRAW else "neighbor"


def _obstacle(config: SamplerConfig, traits: Traits, task: TaskConfig, manifest: Manifest) -> str | None:
    name = config.name
    if name == "graphs" and manifest.graphs is None:
        return "the store is not a set of graphs"
    if name not in ("graphs", "full") and (traits.whole or task.level == "graph"):
        return f"{task.name if task.level == 'graph' else traits.name} works on whole small graphs"
    if name == "cluster" and len(manifest.node_types) > 1:
        return "a store's clusters each hold one node type"
    if name == "precomputed" and task.level == "link":
        return "a step's edges could not leave the hop features"
    if name == "precomputed" and not traits.has_hop_features:
        return "hop features serve one layer that filters stored features, with no encoder or input dropout before it"
    if name not in DRAWING and (config.weighted or config.relation_fanouts):
        return f"it draws no neighbours, and sampler.{'weighted' if config.weighted else 'relation_fanouts'} is set"
    if config.temporal and name not in ("neighbor", "labor"):
        return "its seeds share a subgraph, and sampler.temporal is set"
    if config.temporal and traits.needs.global_support:
        return f"{traits.name} sums over a batch's seeds, later ones too, and sampler.temporal is set"
    return None
