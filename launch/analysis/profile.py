"""`ugnn profile`: the properties of a graph that bear on the choice of a layer."""

from typing import Any

import numpy as np

from launch import console
from launch.analysis.connectivity import estimate_spectral_gap, find_components
from launch.analysis.edges import count_in_degrees, list_relations
from launch.analysis.homophily import LabelHomophily, measure_feature_homophily
from launch.config import Config
from launch.tasks import TASKS, NodeClassification, TaskConfig, resolve_task
from launch.tasks.data import build_splits
from partition.store.manifest import SPLITS, UNLABELLED
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import Ranks

_UNKNOWN = dict.fromkeys(
    [
        "labelled_nodes",
        "labelled_edges",
        "edge_homophily",
        "node_homophily",
        "adjusted_homophily",
        "label_informativeness",
        "local_homophily",
        "feature_homophily",
        "feature_similarity_at_random",
    ]
)


def read_labels_and_splits(
    graph: ShardedGraph, config: TaskConfig, temporal: bool | None, seed: int, memory: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the label and the split of every node of a node task, as a run with these settings has them."""
    task = resolve_task(config, graph.manifest)
    (table,) = task.tables(graph.manifest)
    nodes = graph.local_nodes(graph.schema(table).name)
    splits = build_splits(task, graph, temporal, seed, memory)
    return graph.column(table, "label").take(nodes), splits.codes(table, nodes)


def profile(config: Config, ranks: Ranks) -> dict[str, Any]:
    """Returns the figures of a store. Those of homophily are for one node type, and null where they do not apply."""
    graph = ShardedGraph(config.path("store"), ranks, config.verify)
    types_with_classes = [nodes.name for nodes in graph.manifest.node_types if nodes.label == "class"]
    ntype = getattr(config.task, "node_type", None) or (types_with_classes or graph.ntypes)[0]
    figures = {**_measure_structure(graph), "node_type": ntype, "labels": config.profile.labels, **_UNKNOWN}
    if ntype in types_with_classes or ntype not in graph.ntypes:  # The task refuses an unknown type by name.
        split_keys = config.task.model_dump(include={"split", "fold", "split_by", "split_seed"})
        task = TASKS.validate(split_keys | {"name": NodeClassification.name, "node_type": ntype})
        labels, splits = read_labels_and_splits(graph, task, config.sampler.temporal, config.seed, config.infer.memory)
        if config.profile.labels == "train":
            labels[splits != SPLITS["train"]] = UNLABELLED
        figures["labelled_nodes"] = int((labels >= 0).sum())
        figures |= LabelHomophily.measure(graph, ntype, labels).summarize()
    if graph.manifest.node_type(ntype).features:
        figures |= measure_feature_homophily(graph, ntype)
    return figures


def _measure_structure(graph: ShardedGraph) -> dict[str, Any]:
    """Returns the figures that need neither labels nor features. The spectral gap is the largest component's."""
    degrees = np.concatenate([count_in_degrees(graph, ntype) for ntype in graph.ntypes])
    median, p90, p99 = np.quantile(degrees, [0.5, 0.9, 0.99]).tolist()
    components = find_components(graph)
    sizes = np.bincount(components)
    with console.progress() as bars, console.watched(bars, "spectral gap") as report_progress:
        gap = estimate_spectral_gap(graph, components == sizes.argmax(), report_progress)
    return {
        "nodes": graph.num_nodes,
        "edges": sum(graph.manifest.relations[index].count for index in list_relations(graph)),
        "degree": {"mean": degrees.mean().item(), "median": median, "p90": p90, "p99": p99, "max": int(degrees.max())},
        "isolated_nodes": int(np.count_nonzero(sizes == 1)),
        "components": int(np.count_nonzero(sizes)),
        "largest_component": int(sizes.max()),
        "spectral_gap": gap,
    }
