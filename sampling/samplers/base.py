"""What a sampler is: it says what it can feed, plans each step, and draws the step's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from partition.store.manifest import Manifest
from sampling.batch import Batch
from sampling.data.shards import ShardedGraph
from sampling.examples.base import Examples
from sampling.examples.schedules import Schedule
from sampling.neighbors.blocks import BlockSampler, Fanout
from sampling.neighbors.draws import ALL
from sampling.neighbors.needs import Needs
from sampling.registry import Registry
from sampling.samplers.config import PERFORMANCE_KEYS, SamplerConfig

Level = Literal["node", "edge", "graph"]


@dataclass(frozen=True)
class Demands:
    """All that a sampler knows of the model and the task that it is to feed."""

    model: str
    """The model's name, for messages."""
    task: str
    """The task's name, for messages."""
    hops: list[int]
    """How many hops each layer reads, from the seeds outwards."""
    needs: Needs
    """What the model asks of a batch."""
    level: Level = "node"
    """What the task's examples are."""
    removes_examples: bool = False
    """A step's examples are edges that must leave the step's graph, as in link prediction."""
    whole_graphs: bool = False
    """The model cannot run on sampled blocks."""
    updates_edges: bool = False
    """The reason is that its edges have states."""
    has_hop_features: bool = False
    """The model reads edges only to filter the stored features, in a way that no training changes."""
    repeats_nodes: bool = False
    """A node may be many examples, as in a label table with times."""

    @property
    def needs_whole_graphs(self) -> bool:
        return self.whole_graphs or self.level == "graph"


@dataclass(frozen=True)
class Batching:
    """The run's settings that a schedule is built from."""

    batch_size: int
    seed: int
    memory: int
    """The bytes that a host may use for a pass over the graph."""
    share: float = 1.0
    """The share of a subgraph's examples that one step takes. Link prediction leaves the rest to carry messages."""


class Sampler:
    """The base class takes `batch_size` examples at a time, with all their neighbours.

    A subclass overrides `build_schedule` to choose which examples a step takes, and `draw_blocks` to choose which
    edges they see. Every random choice must follow from the step's key and the nodes' numbers, and never from the
    rank, so that the losses are the same on any cluster.
    """

    name: ClassVar[str]
    Config: ClassVar[type[SamplerConfig]] = SamplerConfig
    """The keys that it takes in the `sampler` section."""
    draws_neighbors: ClassVar[bool] = False
    """It reads the fanouts, and `sampler.weighted`."""
    has_fanout_per_hop: ClassVar[bool] = True
    """There are as many `sampler.fanouts` as the model reads hops."""
    respects_time: ClassVar[bool] = False
    """It can give each seed only what precedes the seed's own time."""
    can_take_recent: ClassVar[bool] = False
    """With `sampler.recent`, it takes each node's most recent edges."""
    feeds_whole_graphs: ClassVar[bool] = False
    """It can feed a model or a task that needs whole graphs."""
    needs_graph_set: ClassVar[bool] = False
    """It works only on a store that is a set of small graphs."""
    uses_hop_features: ClassVar[bool] = False
    """Its batches hold filtered features, which are computed when the job starts, in place of edges."""
    training_only: ClassVar[bool] = False
    """Sampled validation draws neighbours instead of using this sampler."""

    def __init__(self, config: Any, demands: Demands, manifest: Manifest) -> None:
        self.config = config
        self.demands = demands
        self.manifest = manifest

    def priority(self) -> int:
        """With no `sampler.name`, a run takes the workable sampler of the highest priority. `neighbor` has 1."""
        return 0

    def find_obstacle(self) -> str | None:
        """Returns the reason why it cannot feed this model and task from this store, or None if it can."""
        config, demands = self.config, self.demands
        if self.needs_graph_set and self.manifest.graphs is None:
            return "the store is not a set of graphs"
        if demands.updates_edges and demands.level != "graph":
            passes_states = f"{demands.model} passes edge states from layer to layer"
            if not self.feeds_whole_graphs:
                return f"{passes_states}, and each sampled hop has other edges"
            if config.fanouts:
                return f"{passes_states}, and so takes whole graphs, but sampler.fanouts is set"
        if demands.needs_whole_graphs and not self.feeds_whole_graphs:
            return f"{demands.task if demands.level == 'graph' else demands.model} works on whole small graphs"
        if not self.draws_neighbors and (config.weighted or config.relation_fanouts):
            return f"it draws no neighbours, and sampler.{'weighted' if config.weighted else 'relation_fanouts'} is set"
        if config.temporal and not self.respects_time:
            return "the examples have times, and its seeds share a subgraph, in which they would see the future"
        if demands.repeats_nodes and not self.respects_time:
            return "it takes each node once, and a node has many rows of task.labels"
        if config.recent and not self.can_take_recent:
            return "it does not take the most recent edges, and sampler.recent is set"
        if config.recent and config.weighted:
            return "sampler.recent takes the most recent edges, and sampler.weighted draws them by weight"
        if config.temporal and demands.needs.global_support:
            return f"the examples have times, and {demands.model} sums over a batch's seeds, later ones too"
        return None

    def resolve_config(self) -> SamplerConfig:
        """Returns its config with every default that depends on the model filled in."""
        return self.config

    def describe(self) -> dict[str, Any]:
        """Returns the settings that decide its batches. A run records them, and resumes only with the same."""
        # A run from before these two keys existed has not recorded them, and has both off.
        are_off = {key for key in ("recent", "time_inputs") if not getattr(self.config, key)}
        return self.config.model_dump(exclude=PERFORMANCE_KEYS | are_off) | {"fanouts": self.block_fanouts()}

    def exact_fanouts(self) -> list[Fanout]:
        """Returns what scoring and inference read at each hop: -1 for all, 0 for none, or so many most recent."""
        return [ALL] * sum(self.demands.hops)

    def block_fanouts(self) -> list[Fanout]:
        """Returns the fanout of each block of a training batch, from the seeds outwards."""
        return fanouts_by_block(self.exact_fanouts(), self.demands.hops)

    @property
    def whole_graphs(self) -> bool:
        """Whether its batches are whole graphs, and not a block for each hop."""
        return False

    @property
    def seeds_every_node(self) -> bool:
        """Whether every node is a seed of every step, so that sums over the seeds are sums over the graph."""
        return False

    @property
    def constant(self) -> bool:
        """Whether every step has the same batch."""
        return False

    @property
    def draws_uniformly(self) -> bool:
        """Whether its blocks are plain uniform draws, which a GPU can make in its place."""
        return False

    def build_schedule(self, examples: Examples, graph: ShardedGraph, batching: Batching) -> Schedule:
        """Returns the schedule of which examples each step takes. `graph` has the edges that carry messages."""
        return Schedule(examples, batching.batch_size, batching.seed)

    def draw_blocks(self, batch: Batch, blocks: BlockSampler, fanouts: Sequence[Fanout], key: int) -> None:
        """Sets `batch.blocks` and `batch.inputs`, given the batch's seeds. `key` seeds this step's draws."""
        if batch.times is None:
            batch.blocks, batch.inputs = blocks.expand(batch.seeds, fanouts, key)
        else:
            batch.blocks, batch.inputs = blocks.sample_temporal_blocks(batch.seeds, batch.times, fanouts, key)

    def estimate_seeds(self, batch_size: int) -> float:
        """Returns about how many nodes a step computes outputs for. `ugnn explain` costs a step by it."""
        return batch_size


def fanouts_by_block(fanouts: Sequence[Fanout], hops: Sequence[int]) -> list[Fanout]:
    """Turns a fanout for each hop into one for each block. A layer that reads no edges takes a block of fanout 0."""
    remaining = iter(fanouts)
    by_block: list[Fanout] = []
    for layer_hops in hops:
        by_block += [next(remaining) for _ in range(layer_hops)] if layer_hops else [0]
    return by_block


SAMPLERS = Registry[Sampler](SamplerConfig)
register_sampler = SAMPLERS.register
