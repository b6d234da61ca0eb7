"""`ugnn explain`: what a model is, what it reaches, what it costs, and how it can be trained."""

from typing import Any

import numpy as np
import torch

from launch.analysis.assumed import assumed
from launch.analysis.excerpt import excerpt
from launch.config import Config
from launch.inference.trained import Trained, read_best
from launch.models.build import Traits, build_model
from launch.runs.folder import BEST, RunFolder
from launch.tasks import resolve_task
from launch.tasks.data import respects_time
from partition.store.manifest import Manifest
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import Ranks
from sampling.samplers import SAMPLERS, Sampler, choose_sampler, list_suitable_samplers
from unified import ZOO, Graph, LayerError, Model, UnifiedLayer
from unified.analysis import anatomy
from unified.analysis.kronecker import Reduced, obstacle
from unified.analysis.response import responses
from unified.slots.registry import SLOTS

_CPU = torch.device("cpu")
_FREQUENCIES = np.linspace(0, 2, 9)
_MOST_NODES_FOR_SUPPORT = 4096
_MORE_DATA = [(), ("edge_features",), ("positions",), ("expander",), ("edge_features", "positions", "expander")]


def explain(config: Config, ranks: Ranks) -> dict[str, Any]:
    """With a trained `run`, of its model and best weights, unless another model is given."""
    run, asked = RunFolder(config.run, ranks) if config.run else None, config.explain
    if run and ("model" not in config.model_fields_set or _has_trained(run, config)):
        saved, checkpoint, _ = read_best(run)
        store = ShardedGraph(config.store or saved.path("store"), ranks, config.verify)
        trained = Trained(run, checkpoint, saved, store, _CPU)
        assert isinstance(trained.model, Model)
        config, model, manifest, store, weights = saved, trained.model, store.manifest, trained.graph, str(run.root)
    else:
        store = ShardedGraph(config.store, ranks, config.verify) if config.store else None  # type: ignore[assignment]
        (model, manifest), weights = _untrained(config, store), f"untrained, from seed {config.seed}"
    layer, traits, name = (
        model.layers[0],
        Traits.of_model(model, manifest, _CPU),
        model.config.name or config.model.name,
    )
    named = [ZOO[name].family] if name and ZOO[name].layer == layer.spec else []
    slots, meanings = anatomy.slots_of(layer.spec), anatomy.meanings(layer.spec)
    found: dict[str, Any] = {
        "model": name,
        "weights": weights,
        "slots": slots if config.format == "json" else {slot: f"{slots[slot]}: {meanings[slot]}" for slot in SLOTS},
        "equation": anatomy.equation(layer),
        "families": list(dict.fromkeys([*named, *anatomy.families(layer)])),
        "layers": len(model.layers),
        "hops": layer.hops,
        "model_hops": sum(traits.hops),
        "support": "global" if model.global_support else "local",
        "mixes_globally": model.global_support,
        "needs": sorted(model.needs - {"source_degrees", "out_degrees"}),
        "symmetry": layer.symmetry,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        **_training(config, model, traits, manifest, store),
    }
    if model.config.stages:  # The slots above are the first layer's.
        found["equations"] = [{"layer": i, "equation": anatomy.equation(own)} for i, own in enumerate(model.layers, 1)]
    if asked.against is not None:
        other = Config.of({"model": {"name": asked.against} if isinstance(asked.against, str) else asked.against}).model
        pairs = anatomy.differences(layer.spec, other.spec).items()
        found["differences"] = {slot: {"this": ours, "other": theirs} for slot, (ours, theirs) in pairs}
    if filters := [{"layer": i, **r} for i, own in enumerate(model.layers, 1) for r in responses(own, _FREQUENCIES)]:
        found |= {"frequencies": _FREQUENCIES.tolist(), "filters": filters}
    changes_graph = model.rewiring is not None or bool(model.coarsenings)
    reasons = [*map(obstacle, model.layers), changes_graph and "its layers do not all run on the store's graph"]
    if reason := next(filter(None, reasons), None) or (store is None and "it is of a graph, so pass `store`"):
        found["no_kronecker_rank"] = reason
    if store is not None and not layer.domain.lifts:
        piece = excerpt(store, traits.needs, asked.nodes)
        found["graph"] = piece.summary()
        if piece.whole and store.num_nodes <= _MOST_NODES_FOR_SUPPORT and not (manifest.graphs or changes_graph):
            found["mixes_globally"] |= bool(anatomy.support(layer, piece.graph).all(1).any())
        if not reason:
            found["kronecker"] = [_rank(i, own, piece.graph, config.format) for i, own in enumerate(model.layers, 1)]
    return found


def _has_trained(run: RunFolder, config: Config) -> bool:
    saved = run.read_config() if (run.root / BEST).exists() else None
    keys = config.model.model_fields_set - {"pooling"}
    return saved is not None and saved.model.model_dump(include=keys) == config.model.model_dump(include=keys)


def _untrained(config: Config, store: ShardedGraph | None) -> tuple[Model, Manifest]:
    """With no store, on one that has no more than the model needs."""

    def built(manifest: Manifest, outputs: int | None) -> tuple[Model, Manifest]:
        torch.manual_seed(config.seed)
        return build_model(config.model, manifest, outputs, config.learnable_width).eval(), manifest

    if store is not None:
        task = resolve_task(config.task, store.manifest)
        return built(store.manifest, task.readout_width(task.build_target(store)))
    for manifest in map(assumed, _MORE_DATA):
        try:
            return built(manifest, len(manifest.node_types[0].classes))
        except LayerError as error:
            last = error
    raise last


def _training(
    config: Config, model: Model, traits: Traits, manifest: Manifest, store: ShardedGraph | None
) -> dict[str, Any]:
    task, sampler_config = resolve_task(config.task, manifest), config.sampler
    if store is not None and respects_time(task, store, sampler_config.temporal):
        sampler_config = sampler_config.model_copy(update={"temporal": True})
    samplers = list_suitable_samplers(traits.demands(task), manifest, sampler_config.temporal)
    if store is None:  # The store might be a set of graphs.
        samplers += [sampler.name for sampler in SAMPLERS if sampler.needs_graph_set]
    if not samplers:
        return {"samplers": [], "sampler": None, "step": None}
    sampler = choose_sampler(sampler_config, traits.demands(task), manifest)
    step = _step(config, model, sampler, manifest) if not model.domain.lifts else None
    return {"samplers": samplers, "sampler": sampler.name, "step": step}


def _step(config: Config, model: Model, sampler: Sampler, manifest: Manifest) -> dict[str, int]:
    """Forwards and backwards, at the mean degree, and as if sampled neighbours were all distinct."""
    nodes, size = sum(own.count for own in manifest.node_types), config.train.batch_size
    degrees = [relation.count / nodes for relation in manifest.relations]
    rows = min(sampler.estimate_seeds(size), nodes)
    drawn = sampler.draws_neighbors
    fanouts = iter(sampler.config.fanouts or [])
    rows_by_hop, edges_by_hop = [rows], []
    for _ in range(sum(model.hops)):
        fanout = next(fanouts, 0) if drawn else -1
        edges = rows * sum(degree if fanout < 0 else min(degree, fanout) for degree in degrees)
        edges_by_hop.append(0 if sampler.uses_hop_features else edges)
        rows = min(nodes, rows + edges_by_hop[-1] * drawn)
        rows_by_hop.append(rows)
    work, read = 0.0, sum(edges_by_hop)
    for step in model.steps:
        inner, outer = step.hops_after, step.hops_after + step.layer.hops
        sizes = rows_by_hop[inner], rows_by_hop[outer], sum(edges_by_hop[inner:outer])
        work += anatomy.multiply_adds(dict(step.layer.named_children()), *sizes)
    work += rows * sum(weight.numel() for weight in model.encoders.parameters()) / len(manifest.node_types)
    return {"input_nodes": round(rows), "edges": round(read), "multiply_adds": round(3 * work)}


def _rank(depth: int, layer: UnifiedLayer, graph: Graph, format: str) -> dict[str, Any]:
    reduced = Reduced(layer, graph)
    found = {"layer": depth, "channels": reduced.channels, "rank": reduced.rank}
    return found | {"combination": reduced.combination.tolist()} if format == "json" else found
