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
    """A store and a `BlockSampler` over it, which takes and gives the user's ids."""

    def __init__(self, root, ranks, sampler_options=None, **needs):
        self.stored = Stored(root)
        self.graph = ShardedGraph(str(root), ranks)
        self.channel = ranks.main
        self.ids = {name: np.array(self.stored.nodes(name)["id"]) for name in self.stored.types}
        edge_sampler = EdgeSampler(self.graph, ranks.main, data=Needs(**needs).edge_data, **sampler_options or {})
        self.sampler = BlockSampler(edge_sampler, Needs(**needs))
        self._examples = {
            name: NodeExamples(self.graph, SplitIndex(self.graph, [self.graph.nodes(name)], lambda _, rows: rows >= 0))
            for name in self.ids
        }

    def sample(self, seeds, fanouts, key=0, node_type="node"):
        number = {node: i for i, node in enumerate(self.ids[node_type].tolist())}
        batch = self._examples[node_type].plan_nodes(np.array([number[seed] for seed in seeds], int))
        batch.blocks, batch.inputs = self.sampler.expand(batch.seeds, fanouts, key)
        return batch

    def neighbors(self, batch, hop=0, relation=PLAIN):
        """Returns the sampled sources of each destination of a block. Hop 0 is the seeds' own."""
        edges = batch.blocks[-1 - hop].relations[relation]
        src, dst = (self.ids[name][batch.inputs[name]] for name in relation[::2])
        lists = np.split(src[edges.sources.numpy()], edges.offsets[1:-1].numpy())
        return {
            node: sorted(sources.tolist()) for node, sources in zip(dst[: edges.num_dst].tolist(), lists, strict=False)
        }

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


def loaders_for(store, ranks, *arguments):
    return trainer_for(store, ranks, *arguments).loaders


def matrix(store, *columns, relation=0):
    """Returns the stored edges as arrays of the source's number, the destination's, and the columns."""
    stored = Stored(store)
    schema = stored.manifest["relations"][relation]
    numbers = [{node: i for i, node in enumerate(stored.nodes(schema[end])["id"])} for end in ("src_type", "dst_type")]
    src, dst, *data = zip(*stored.edges(*columns, relation=relation), strict=True)
    return np.array([numbers[0][u] for u in src]), np.array([numbers[1][v] for v in dst]), *map(np.array, data)


def dense_adjacency(src, dst, weight, count):
    result = np.zeros((count, count))
    np.add.at(result, (dst, src), weight)
    return result


def block_edges(batch, block, key=PLAIN):
    """Returns a block's edges as (source, destination), in the store's numbers."""
    edges = block.relations[key]
    ends = batch.inputs[key[0]][edges.sources.numpy()], batch.inputs[key[2]][edges.targets.numpy()]
    return list(zip(*(end.tolist() for end in ends), strict=True))
