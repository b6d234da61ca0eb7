"""The rows of a label table as examples. A node may have many, each at a time of its own."""

import numpy as np
import pyarrow as pa
import torch

from sampling.batch import Batch
from sampling.data.times import latest_visible
from sampling.examples.base import NodeExamples, PlanOptions
from sampling.kernels import relabel
from sampling.neighbors.bundles import NODE_BITS
from sampling.neighbors.filters import Subgraph


class LabelRowExamples(NodeExamples):
    """A row's seed is its node, which sees only what is strictly earlier than the row."""

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        examples = self.graph.ranks.local_slice(numbers)
        nodes = self.find_nodes(examples)
        if options.timed:
            latest = latest_visible(self.graph, self.read("time", examples), strictly=True)
            times, time_indices = np.unique(latest, return_inverse=True)
            copies, targets = relabel(time_indices << 32 | nodes)
            batch = Batch(examples, {self.ntype: copies & NODE_BITS}, torch.from_numpy(targets))
            batch.times = {self.ntype: times[copies >> 32]}
        else:
            batch = self.plan_nodes(nodes)
            batch.examples = examples
        batch.labels = self.read_optional("label", examples)
        return batch

    def find_nodes(self, numbers: np.ndarray) -> np.ndarray:
        return self.read("node", numbers)

    def identify(self, numbers: np.ndarray) -> dict[str, pa.Array]:
        return {"id": self.graph.fetch_ids(self.graph.nodes(self.ntype), self.find_nodes(numbers))}
