"""Ranks all the items for a few users, by a run's own decoder, without those that each user has seen."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from launch.inference.live.model import LiveModel, LiveRequest
from launch.inference.live.work import TooMuchWork
from sampling.data.shards import EMPTY, ShardedGraph
from sampling.neighbors.history import History
from sampling.spans import expand_spans, offsets_of, span_lengths

_VALUES_AT_ONCE = 1 << 22
_USERS_AT_ONCE = 256


class Recommender:
    """The users are the sources of one of the run's relations, and the items its destinations.

    Args:
        relation: That relation's index in the store.
        item_rows: The stored items' embeddings, [items, width], in any order.
        item_nodes: The store's number for each of those.
    """

    def __init__(self, model: LiveModel, relation: int, item_rows: np.ndarray, item_nodes: np.ndarray) -> None:
        trained = self._trained = model.trained
        graph = trained.graph
        self._relation = relation
        self.user_type, _, self.item_type = graph.manifest.relations[relation].key
        self._decoder_relation = [index for _, index in trained.task.tables(graph.manifest)].index(relation)
        self._item_rows = item_rows
        self._item_nodes = item_nodes
        self._row_of_item = item_nodes.argsort()
        self._transpose = graph.manifest.transpose_of(relation)
        if self._transpose is None:
            self._offsets, self._out_neighbors = _list_out_neighbors(graph, relation)

    def count_pairs(self, request: LiveRequest, num_users: int, limit: int) -> None:
        """Refuses a request that would score too many pairs. One user's are always allowed."""
        num_items = len(self._item_rows) + len(request.additions.ids[self.item_type])
        if num_users > max(1, limit // num_items):
            raise TooMuchWork(
                f"with {num_items:,} items, a request may ask for at most {max(1, limit // num_items):,} users "
                "(serve.max_pairs)"
            )

    @torch.no_grad()
    def rank(
        self, request: LiveRequest, users: np.ndarray, user_rows: np.ndarray, k: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each user's best items and their scores. An item is its row, and the new follow the stored."""
        num_stored = len(self._item_rows)
        new_items = num_stored + np.arange(len(request.additions.ids[self.item_type]))
        new_rows = request.embed(self.item_type, new_items, np.zeros(len(new_items), bool))[1]
        decoder: Any = self._trained.head.decoder
        pair_values = decoder.cost + 4 * self._trained.meta.target.pair_width
        tile = max(1, _VALUES_AT_ONCE // (user_rows.shape[1] + pair_values * min(len(users), _USERS_AT_ONCE)))
        starts = range(0, num_stored, tile)
        tiles = [(i, self._item_nodes[i : i + tile], self._item_rows[i : i + tile]) for i in starts]
        tiles += [
            (num_stored + i, new_items[i : i + tile], new_rows[i : i + tile]) for i in range(0, len(new_items), tile)
        ]

        lists = []
        for start in range(0, len(users), _USERS_AT_ONCE):
            some = slice(start, start + _USERS_AT_ONCE)
            seen_by, seen_rows = self._list_seen(request, users[some])
            best_scores = torch.empty(len(users[some]), 0)
            best_rows = torch.empty(len(users[some]), 0, dtype=torch.int64)
            for first, items, item_rows in tiles:
                scores = self._score(request, users[some], user_rows[some], items, item_rows)
                is_here = (seen_rows >= first) & (seen_rows < first + len(items))
                scores.numpy()[seen_by[is_here], seen_rows[is_here] - first] = -np.inf
                scores, columns = scores.topk(min(k, len(items)))
                scores = torch.cat([best_scores, scores], 1)
                best_scores, places = scores.topk(min(k, scores.shape[1]))
                best_rows = torch.cat([best_rows, first + columns], 1).gather(1, places)
            for rows, values in zip(best_rows.numpy(), best_scores.numpy(), strict=True):
                lists.append((rows[values > -np.inf], values[values > -np.inf]))
        return lists

    def _score(
        self, request: LiveRequest, users: np.ndarray, user_rows: np.ndarray, items: np.ndarray, item_rows: np.ndarray
    ) -> Tensor:
        """Returns [users, items]."""
        trained = self._trained
        histories = None
        if trained.meta.target.pair_width and trained.meta.time_inputs:
            graph = request.timed_graph
            history = History(graph, trained.meta.time_inputs, graph.ranks.main)
            ntypes = (self.user_type, self.item_type)
            described = history.describe_pairs(ntypes, users[:, None], items[None], np.array(request.end))
            histories = torch.from_numpy(described)
        relations = torch.full((len(users), 1), self._decoder_relation)
        ends = torch.tensor(user_rows)[:, None], torch.tensor(item_rows)[None]
        return trained.head.get_submodule("decoder")(*ends, relations, histories)[..., 0].contiguous()

    def _list_seen(self, request: LiveRequest, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pairs to leave out: a position among some sorted users, and an item's row."""
        graph = self._trained.graph
        stored = users[users < graph.manifest.node_type(self.user_type).count]
        if self._transpose is None:
            spans = np.stack([self._offsets[stored], self._offsets[stored + 1]], 1)
            take_items: Any = self._out_neighbors.take
        else:
            spans = graph.spans[self._transpose].take(stored)
            take_items = graph.edge_column(self._transpose, "src").take
        request.meter.count(int(span_lengths(spans).sum()))
        seen_by = [stored.repeat(span_lengths(spans))]
        seen = [take_items(expand_spans(spans))]
        if edges := request.all_edges.get(self._relation):
            is_asked = np.isin(edges["src"], users)
            seen_by.append(edges["src"][is_asked])
            seen.append(edges["dst"][is_asked])
        if self.user_type == self.item_type and not self._trained.meta.target.loops:
            seen_by.append(users)
            seen.append(users)
        rows = np.concatenate([EMPTY, *seen])
        is_stored = rows < len(self._item_rows)
        rows[is_stored] = self._row_of_item[rows[is_stored]]
        return np.searchsorted(users, np.concatenate(seen_by)), rows


def _list_out_neighbors(graph: ShardedGraph, relation: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each source's edges start, and their destinations, for a store that keeps no reverses."""
    src_type, _, dst_type = graph.manifest.relations[relation].key
    nodes = graph.local_nodes(dst_type)
    spans = graph.spans[relation].take(nodes)
    src = graph.edge_column(relation, "src").take(expand_spans(spans))
    offsets = offsets_of(np.bincount(src, minlength=graph.manifest.node_type(src_type).count))
    return offsets, nodes.astype(np.int32).repeat(span_lengths(spans))[src.argsort()]
