"""The examples of recommendation: edges from users to items, each set against items that its user has not seen."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from sampling.batch import Batch
from sampling.data.column import Column
from sampling.data.shards import EMPTY
from sampling.examples.base import PlanOptions
from sampling.examples.edges import ENDS, EdgeGroup, Negatives
from sampling.examples.links import TrainingLinks
from sampling.neighbors.draws import EdgeRequest, EdgeSampler
from sampling.neighbors.filters import EdgeFilter, Subgraph


@dataclass
class Interactions(TrainingLinks):
    """Edges of one relation, which share their negatives. Only the item is ever replaced.

    A batch's `excluded` is a dense mask, of the negatives to which the example's user has an edge that carries
    messages. Its `labels` are [examples, 1], with each one's weight in the loss.
    """

    allows_loops: bool = False
    weights: Column | None = None
    """For each edge of the relation. With None, all weigh the same."""

    @property
    def relation(self) -> int:
        return self.index.tables[0][1]

    def _choose_negatives(
        self, groups: list[EdgeGroup], subgraph: Subgraph | None, key: int, options: PlanOptions
    ) -> list[Negatives]:
        (group,) = groups
        _, items = super()._choose_negatives(groups, subgraph, key, options)[0].nodes
        all_users = np.unique(group.edges[:, ENDS][:, 0])
        users = group.edges[group.is_on_rank, ENDS][:, 0]
        is_excluded = self._mask_seen(all_users, items[0], options)[np.searchsorted(all_users, users)]
        if group.ntypes[0] == group.ntypes[1] and not self.allows_loops:
            is_excluded |= users[:, None] == items
        excluded = [torch.from_numpy(is_excluded[:, :0]), torch.from_numpy(is_excluded)]
        return [Negatives([EMPTY[None], items], excluded)]

    def _mask_seen(self, users: np.ndarray, items: np.ndarray, options: PlanOptions) -> np.ndarray:
        """Returns [users, items], given the sorted users of the global batch. Collective."""
        user_type = self.graph.manifest.relations[self.relation].src_type
        from_users = EdgeFilter(subgraph=Subgraph({user_type: users}))
        (draw,) = EdgeSampler(self.messages, options.channel, from_users).draw([EdgeRequest(self.relation, items)])
        columns = np.arange(len(items)).repeat(np.diff(draw.offsets))
        is_seen = np.zeros((len(users), len(items)), bool)
        is_seen[np.searchsorted(users, draw.edges["src"]), columns] = True
        return is_seen

    def _read_edge_data(self, batch: Batch) -> None:
        weights = np.ones(len(batch.examples)) if self.weights is None else self.weights.take(batch.examples)
        batch.labels = torch.from_numpy(weights).float()[:, None]


@dataclass
class RankedInteractions(Interactions):
    """Held-out edges, each of which is looked up in its user's list of best items.

    A batch's `labels` are [examples, 3]: the weight; the item's rank in the list, from 1, or 0 if it is not there; and
    how many examples of this split its user has.
    """

    lists: Column | None = None
    """[users, 1 + k]: each user's number of examples, and then the best items. Scoring sets it before any batch."""

    def plan(self, numbers: np.ndarray, subgraph: Subgraph | None, key: int, options: PlanOptions) -> Batch:
        batch = super().plan(numbers, subgraph, key, options)
        if self.lists is None:  # A training loop of the user's own ranks nothing.
            return batch
        assert batch.labels is not None
        users, items = self.read_endpoints(batch.examples)
        rows = self.graph.read(self.lists, users, options.channel)
        is_hit = rows[:, 1:] == items[:, None]
        ranks = np.where(is_hit.any(1), 1 + is_hit.argmax(1), 0)
        outcomes = torch.from_numpy(np.stack([ranks, rows[:, 0]], 1)).float()
        return replace(batch, labels=torch.cat([batch.labels, outcomes], 1))

    def _find_edges_to_remove(self, edges: np.ndarray) -> dict[int, np.ndarray]:
        return {}
