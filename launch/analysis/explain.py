"""`ugnn explain`: what a model is, what it reaches, what it costs, and how it can be trained."""

from typing import Any

import numpy as np
import torch

from launch.analysis.example_store import build_example_manifest
from launch.analysis.excerpt import load_excerpt
from launch.config import Config
from launch.inference.trained import TrainedModel, read_saved_run
from launch.models.build import ModelTraits, build_model
from launch.runs.folder import BEST, RunFolder
from launch.tasks import Task, resolve_task
from launch.tasks.data import respects_time
from launch.tasks.label_table import with_label_table
from partition.store.manifest import Manifest
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import Ranks
from sampling.samplers import SAMPLERS, Sampler, SamplerConfig, choose_sampler, list_suitable_samplers
from unified import ZOO, Graph, LayerError, Model, ModelConfig, UnifiedLayer
from unified.analysis import anatomy
from unified.analysis.kronecker import Reduced, obstacle
from unified.analysis.response import responses
from unified.slots.registry import SLOTS

_CPU = torch.device("cpu")
_FREQUENCIES = np.linspace(0, 2, 9)
_MAX_NODES_FOR_SUPPORT = 4096
_EXAMPLE_DATA = [(), ("edge_features",), ("positions",), ("expander",), ("edge_features", "positions", "expander")]


def explain(config: Config, ranks: Ranks) -> dict[str, Any]:
    """Describes the config's model or, if `run` is set and no other model is given, that run's best model.

    With `explain.ids` or `explain.pairs`, it explains those predictions of the run instead.
    """
    options = config.explain
    if options.ids is not None or options.pairs is not None:
        from launch.analysis.attribution.job import explain_predictions  # Only that needs the extra `analysis`.

        return explain_predictions(config, ranks)
    output_format = config.format
    folder = RunFolder(config.run, ranks) if config.run else None
    store: ShardedGraph | None
    if folder and ("model" not in config.model_fields_set or _has_trained(folder, config.model)):
        run = read_saved_run(folder).with_one_task(config.infer.task)
        store = ShardedGraph(config.store or run.config.path("store"), ranks, config.verify)
        trained = TrainedModel(run, store, _CPU)
        assert isinstance(trained.model, Model)
        config = run.config
        model = trained.model
        manifest = store.manifest
        task = trained.task
        traits = trained.traits
        store, as_of = trained.find_final_view()
        weights = str(folder.root)
    else:
        if config.store:
            store = ShardedGraph(config.store, ranks, config.verify)
            store = with_label_table(store, config.task, config.infer.memory)
            manifest = store.manifest
            task = resolve_task(config.task, manifest)
            num_outputs = task.readout_width(task.build_target(store))
            torch.manual_seed(config.seed)
            width, with_features = config.learnable_width, config.learnable.with_features
            model = build_model(config.model, manifest, num_outputs, width, with_features=with_features).eval()
        else:
            store = None
            model, manifest = _build_without_store(config.model, config.learnable_width, config.seed)
        weights = f"untrained, from seed {config.seed}"
        task = resolve_task(config.task, manifest)
        traits = ModelTraits.of_model(model, manifest, _CPU)
        as_of = None

    name = model.config.name or config.model.name
    result = {
        "model": name,
        "weights": weights,
        **_describe_model(model, name, output_format),
        **_describe_training(model, traits, task, config.sampler, config.train.batch_size, manifest, store),
    }
    if model.config.stages:  # The slots above are one layer's.
        result["equations"] = [
            {"layer": depth, "equation": anatomy.equation(layer)} for depth, layer in enumerate(model.layers, 1)
        ]
    if options.against is not None:
        result["differences"] = _compare_slots(_get_main_layer(model, name), options.against)
    result |= _describe_filters(model)

    no_rank_reason = _explain_missing_rank(model, has_store=store is not None)
    if no_rank_reason:
        result["no_kronecker_rank"] = no_rank_reason
    if store is not None and not model.layers[0].domain.lifts:
        excerpt = load_excerpt(store, traits.needs, options.nodes, as_of)
        result["graph"] = excerpt.summarize()
        is_small = excerpt.is_whole_store and store.num_nodes <= _MAX_NODES_FOR_SUPPORT
        if is_small and not manifest.graphs and not _changes_graph(model):
            result["mixes_globally"] |= bool(anatomy.support(model.layers[0], excerpt.graph).all(1).any())
        if not no_rank_reason:
            result["kronecker"] = [
                {"layer": depth, **_measure_rank(layer, excerpt.graph, output_format)}
                for depth, layer in enumerate(model.layers, 1)
            ]
    return result


def _has_trained(folder: RunFolder, config: ModelConfig) -> bool:
    """Tells whether the run has trained a model that agrees with every key that the user has set."""
    saved = folder.read_config() if (folder.root / BEST).exists() else None
    keys = config.model_fields_set - {"pooling"}
    return saved is not None and saved.model.model_dump(include=keys) == config.model_dump(include=keys)


def _build_without_store(config: ModelConfig, learnable_width: int, seed: int) -> tuple[Model, Manifest]:
    """Builds the model for the first example store that has all that it needs."""
    for data in _EXAMPLE_DATA:
        manifest = build_example_manifest(data)
        torch.manual_seed(seed)
        try:
            return build_model(config, manifest, len(manifest.node_types[0].classes), learnable_width).eval(), manifest
        except LayerError as error:
            last_error = error
    raise last_error


def _get_main_layer(model: Model, name: str | None) -> UnifiedLayer:
    """Returns a layer of the named architecture's main stack, or else the first."""
    main = model.config.model_copy(update={"name": name}).main_spec
    return next(layer for layer in model.layers if layer.spec == main)


def _describe_model(model: Model, name: str | None, format: str) -> dict[str, Any]:
    """Returns the main layer's slots and equation, and the whole model's reach and size."""
    layer = _get_main_layer(model, name)
    slots = anatomy.slots_of(layer.spec)
    if format != "json":
        meanings = anatomy.meanings(layer.spec)
        slots = {slot: f"{slots[slot]}: {meanings[slot]}" for slot in SLOTS}
    families = [family for own in model.layers for family in anatomy.families(own)]
    named_family = [ZOO[name].family] if name and ZOO[name].layer == layer.spec else []
    return {
        "slots": slots,
        "equation": anatomy.equation(layer),
        "families": list(dict.fromkeys([*named_family, *families])),
        "layers": len(model.layers),
        "hops": layer.hops,
        "model_hops": sum(model.hops),
        "support": "global" if model.global_support else "local",
        "mixes_globally": model.global_support,
        "needs": sorted(model.needs - {"source_degrees", "out_degrees"}),
        "symmetry": model.symmetry,
        "parameters": sum(weight.numel() for weight in model.parameters()),
    }


def _describe_training(
    model: Model,
    traits: ModelTraits,
    task: Task,
    config: SamplerConfig,
    batch_size: int,
    manifest: Manifest,
    store: ShardedGraph | None,
) -> dict[str, Any]:
    """Returns the samplers that suit the model, the one that a run would take, and the cost of its step."""
    if store is not None and (config.temporal or respects_time(task, store, config.temporal)):
        config = config.model_copy(update={"temporal": True})
    samplers = list_suitable_samplers(traits.demands(task), manifest, config.temporal)
    if store is None:  # The store might be a set of graphs.
        samplers += [sampler.name for sampler in SAMPLERS if sampler.needs_graph_set]
    if not samplers:
        return {"samplers": [], "sampler": None, "step": None}
    sampler = choose_sampler(config, traits.demands(task), manifest)
    step = None if model.domain.lifts else _estimate_step_cost(model, sampler, batch_size, manifest)
    return {"samplers": samplers, "sampler": sampler.name, "step": step}


def _estimate_step_cost(model: Model, sampler: Sampler, batch_size: int, manifest: Manifest) -> dict[str, int]:
    """Counts a step forwards and backwards, at the mean degree, and as if sampled neighbours were all distinct."""
    num_nodes = sum(nodes.count for nodes in manifest.node_types)
    degrees = [relation.count / num_nodes for relation in manifest.relations]
    fanouts = iter(sampler.config.fanouts or [])
    num_rows = min(sampler.estimate_seeds(batch_size), num_nodes)
    rows_by_hop = [num_rows]
    edges_by_hop = []
    for _ in range(sum(model.hops)):
        fanout = next(fanouts, 0) if sampler.draws_neighbors else -1
        num_edges = num_rows * sum(degree if fanout < 0 else min(degree, fanout) for degree in degrees)
        if sampler.uses_hop_features:
            num_edges = 0
        if sampler.draws_neighbors:
            num_rows = min(num_nodes, num_rows + num_edges)
        edges_by_hop.append(num_edges)
        rows_by_hop.append(num_rows)
    forward = 0.0
    for step in model.steps:
        inner = step.hops_after
        outer = inner + step.layer.hops
        slots = dict(step.layer.named_children())
        forward += anatomy.multiply_adds(slots, rows_by_hop[inner], rows_by_hop[outer], sum(edges_by_hop[inner:outer]))
    forward += num_rows * sum(weight.numel() for weight in model.encoders.parameters()) / len(manifest.node_types)
    return {"input_nodes": round(num_rows), "edges": round(sum(edges_by_hop)), "multiply_adds": round(3 * forward)}


def _compare_slots(layer: UnifiedLayer, against: str | dict[str, Any]) -> dict[str, Any]:
    other = Config.of({"model": {"name": against} if isinstance(against, str) else against}).model
    differences = anatomy.differences(layer.spec, other.main_spec)
    return {slot: {"this": ours, "other": theirs} for slot, (ours, theirs) in differences.items()}


def _describe_filters(model: Model) -> dict[str, Any]:
    """Returns the frequency response of each spectral filter, if the model has any."""
    filters = []
    for depth, layer in enumerate(model.layers, 1):
        filters += [{"layer": depth, **response} for response in responses(layer, _FREQUENCIES)]
    return {"frequencies": _FREQUENCIES.tolist(), "filters": filters} if filters else {}


def _changes_graph(model: Model) -> bool:
    return model.rewiring is not None or bool(model.coarsenings)


def _explain_missing_rank(model: Model, has_store: bool) -> str | None:
    """Says why the model has no Kronecker rank, or returns None if it has one."""
    for layer in model.layers:
        if reason := obstacle(layer):
            return reason
    if _changes_graph(model):
        return "its layers do not all run on the store's graph"
    return None if has_store else "it is of a graph, so pass `store`"


def _measure_rank(layer: UnifiedLayer, graph: Graph, format: str) -> dict[str, Any]:
    reduced = Reduced(layer, graph)
    result: dict[str, Any] = {"channels": reduced.channels, "rank": reduced.rank}
    if format == "json":
        result["combination"] = reduced.combination.tolist()
    return result
