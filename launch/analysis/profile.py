"""`ugnn profile`: the properties of a graph that bear on the choice of a layer."""

from typing import Any

import numpy as np

from launch import console
from launch.analysis.connectivity import components, spectral_gap
from launch.analysis.edges import given_relations, in_degrees
from launch.analysis.homophily import Agreement, feature_homophily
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


def labels_and_splits(graph: ShardedGraph, task_config: TaskConfig, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Returns the label and the split of every node of a node task, as a run of this config has them."""
    task = resolve_task(task_config, graph.manifest)
    (table,) = task.tables(graph.manifest)
    nodes = graph.local_nodes(graph.schema(table).name)
    splits = build_splits(task, graph, config.sampler.temporal, config.seed, config.infer.memory)
    return graph.column(table, "label").take(nodes), splits.codes(table, nodes)


def profile(config: Config, ranks: Ranks) -> dict[str, Any]:
    graph = ShardedGraph(config.path("store"), ranks, config.verify)
    manifest, classed = graph.manifest, [own.name for own in graph.manifest.node_types if own.label == "class"]
    degrees, firsts = np.concatenate([in_degrees(graph, kind) for kind in graph.ntypes]), components(graph)
    sizes, (median, p90, p99) = np.bincount(firsts), np.quantile(degrees, [0.5, 0.9, 0.99]).tolist()
    with console.progress() as bars, console.watched(bars, "spectral gap") as tell:
        gap = spectral_gap(graph, firsts == sizes.argmax(), tell)
    found = {
        "nodes": graph.num_nodes,
        "edges": sum(manifest.relations[index].count for index in given_relations(graph)),
        "degree": {"mean": degrees.mean().item(), "median": median, "p90": p90, "p99": p99, "max": int(degrees.max())},
        "isolated_nodes": int(np.count_nonzero(sizes == 1)),
        "components": int(np.count_nonzero(sizes)),
        "largest_component": int(sizes.max()),
        "spectral_gap": gap,
        "node_type": (kind := getattr(config.task, "node_type", None) or (classed or graph.ntypes)[0]),
        "labels": config.profile.labels,
        **_UNKNOWN,
    }
    if kind in classed or kind not in graph.ntypes:
        own = config.task.model_dump(include={"split", "fold", "split_by", "split_seed"})
        own |= {"name": NodeClassification.name, "node_type": kind}
        labels, codes = labels_and_splits(graph, TASKS.validate(own), config)
        labels[(codes != SPLITS["train"]) & (config.profile.labels == "train")] = UNLABELLED
        found |= {"labelled_nodes": int((labels >= 0).sum()), **Agreement.of(graph, kind, labels).figures()}
    return found | (feature_homophily(graph, kind) if manifest.node_type(kind).features else {})
