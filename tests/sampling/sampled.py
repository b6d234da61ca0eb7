"""Samples a store, and tells what was drawn in the user's ids."""

import numpy as np
import torch

from launch.training.trainer import Trainer
from sampling.data.shards import ShardedGraph
from sampling.examples.base import NodeExamples
from sampling.examples.split_index import SplitIndex
from sampling.neighbors.blocks import BlockSampler
from sampling.neighbors.draws import EdgeSampler
from sampling.neighbors.needs import Needs
from tests.graphs import Stored, build, write
from tests.jobs import config

PLAIN = ("node", "edge", "node")


class Sampled:
    def __init__(self, root, ranks, drawing=None, **needs):
        self.stored, self.graph, self.channel = Stored(root), ShardedGraph(str(root), ranks), ranks.main
        self.ids = {name: np.array(self.stored.nodes(name)["id"]) for name in self.stored.types}
        drawer = EdgeSampler(self.graph, ranks.main, data=Needs(**needs).edge_data, **drawing or {})
        self.sampler = BlockSampler(drawer, Needs(**needs))
        self._examples = {
            name: NodeExamples(self.graph, SplitIndex(self.graph, [self.graph.nodes(name)], lambda _, rows: rows >= 0))
            for name in self.ids
        }

    def sample(self, seeds, fanouts, key=0, node_type="node"):
        number = {node: i for i, node in enumerate(self.ids[node_type].tolist())}
        batch = self._examples[node_type].plan_nodes(np.array([number[seed] for seed in seeds], int))
        batch.blocks, batch.inputs = self.sampler.expand(batch.seeds, fanouts, key)
        return batch

    def heard(self, batch, hop=0, relation=PLAIN):
        """For each destination of a block, its sampled sources."""
        edges = batch.blocks[-1 - hop].relations[relation]
        src, dst = (self.ids[name][batch.inputs[name]] for name in relation[::2])
        runs = np.split(src[edges.sources.numpy()], edges.offsets[1:-1].numpy())
        return {node: sorted(run.tolist()) for node, run in zip(dst[: edges.num_dst].tolist(), runs, strict=False)}

    def features(self, batch):
        return self.graph.fetch(self.graph.node_column("node", "feat"), batch.inputs["node"], self.channel)


def directed(tmp_path, ranks, src, dst, **needs):
    write(tmp_path / "tables", edges={"src": src, "dst": dst})
    return Sampled(build(tmp_path, 3, "hash", directed=True), ranks, **needs)


def trainer_for(store, ranks, *arguments):
    settings = config(*arguments)
    trainer = Trainer(settings, ShardedGraph(str(store), ranks, settings.verify), torch.device("cpu"))
    trainer.prepare(1)
    return trainer


def feed_for(store, ranks, *arguments):
    return trainer_for(store, ranks, *arguments).loaders


def matrix(store, *columns, relation=0):
    """The stored edges as arrays of the source's number, the destination's, and the columns."""
    stored = Stored(store)
    about = stored.manifest["relations"][relation]
    numbers = [{node: i for i, node in enumerate(stored.nodes(about[end])["id"])} for end in ("src_type", "dst_type")]
    src, dst, *data = zip(*stored.edges(*columns, relation=relation), strict=True)
    return np.array([numbers[0][u] for u in src]), np.array([numbers[1][v] for v in dst]), *map(np.array, data)


def dense_of(src, dst, weight, count):
    result = np.zeros((count, count))
    np.add.at(result, (dst, src), weight)
    return result


def pairs_of(batch, block, key=PLAIN):
    """A block's edges as (source, destination), in the store's numbers."""
    edges = block.relations[key]
    ends = batch.inputs[key[0]][edges.sources.numpy()], batch.inputs[key[2]][edges.targets.numpy()]
    return list(zip(*(end.tolist() for end in ends), strict=True))
