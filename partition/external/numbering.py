"""The store's order for the nodes: by part, then by type, then by cluster, then as they were read."""

import numpy as np

from partition.caching import compiled


class Numbering:
    """Renumbers the nodes of all types at once.

    A node's *number* counts within its type. Its *position* counts through all the types, in the store's order.
    """

    def __init__(self, counts: list[int], parts: np.ndarray, num_parts: int, clusters: np.ndarray) -> None:
        """`counts` has each type's nodes. `parts` and `clusters` run over all the nodes, type after type."""
        self._parts = parts
        self._first_of_type = np.cumsum([0, *counts])
        self._new_numbers = np.empty(len(parts), np.int32)
        self._starts_cluster = np.zeros(len(parts), bool)
        sizes = _count_by_part_and_type(parts, self._first_of_type, num_parts)
        self.bounds = np.vstack([np.zeros_like(sizes[0]), sizes.cumsum(0)]).T.copy()
        """[types, parts + 1]: part p has a type's numbers from `bounds[type, p]` up to `bounds[type, p + 1]`."""
        self._first_positions = sizes.cumsum().reshape(sizes.shape) - sizes
        self.part_positions = np.r_[self._first_positions[:, 0], len(parts)]
        """Part p has the positions from `part_positions[p]` up to `part_positions[p + 1]`."""
        self._position_shifts = self._first_positions - self.bounds.T[:-1]
        _number_nodes(
            _order_by_cluster(clusters),
            parts,
            clusters,
            self._first_of_type,
            self.bounds,
            self._position_shifts,
            self._new_numbers,
            self._starts_cluster,
        )

    def get_new_numbers(self, ntype: int) -> np.ndarray:
        """Returns the new number for each old one."""
        return self._new_numbers[self._first_of_type[ntype] : self._first_of_type[ntype + 1]]

    def find_positions(self, ntype: int, first: int, last: int) -> np.ndarray:
        """Returns the positions of the nodes whose old numbers run from `first` up to `last`."""
        nodes = slice(self._first_of_type[ntype] + first, self._first_of_type[ntype] + last)
        return self._new_numbers[nodes] + self._position_shifts[self._parts[nodes], ntype]

    def list_clusters(self, part: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the number of the first node of each of a part's clusters, and that node's type."""
        first, last = self.part_positions[part : part + 2]
        positions = first + np.flatnonzero(self._starts_cluster[first:last])
        ntypes = np.searchsorted(self._first_positions[part], positions, side="right") - 1
        return positions - self._position_shifts[part, ntypes], ntypes.astype(np.int32)


@compiled
def _count_by_part_and_type(parts: np.ndarray, first_of_type: np.ndarray, num_parts: int) -> np.ndarray:
    sizes = np.zeros((num_parts, len(first_of_type) - 1), np.int64)
    for ntype in range(len(first_of_type) - 1):
        for node in range(first_of_type[ntype], first_of_type[ntype + 1]):
            sizes[parts[node], ntype] += 1
    return sizes


@compiled
def _order_by_cluster(clusters: np.ndarray) -> np.ndarray:
    """Is a stable argsort, by counting."""
    num_clusters = 0
    for cluster in clusters:
        num_clusters = max(num_clusters, cluster + 1)
    next_place = np.zeros(num_clusters + 1, np.int32)
    for cluster in clusters:
        next_place[cluster + 1] += 1
    for cluster in range(num_clusters):
        next_place[cluster + 1] += next_place[cluster]
    order = np.empty(len(clusters), np.int32)
    for node in range(len(clusters)):
        order[next_place[clusters[node]]] = node
        next_place[clusters[node]] += 1
    return order


@compiled
def _number_nodes(
    order: np.ndarray,
    parts: np.ndarray,
    clusters: np.ndarray,
    first_of_type: np.ndarray,
    bounds: np.ndarray,
    position_shifts: np.ndarray,
    new_numbers: np.ndarray,
    starts_cluster: np.ndarray,
) -> None:
    """Gives each node, in this order, the next number of its type and part. Marks where each cluster starts."""
    next_number = bounds.copy()
    last_cluster = np.full(bounds.shape, -1, np.int32)
    ntype = 0
    for node in order:
        if node < first_of_type[ntype]:  # Within a cluster, the types rise.
            ntype = 0
        while node >= first_of_type[ntype + 1]:
            ntype += 1
        part = parts[node]
        new_numbers[node] = next_number[ntype, part]
        next_number[ntype, part] += 1
        if last_cluster[ntype, part] != clusters[node]:
            last_cluster[ntype, part] = clusters[node]
            starts_cluster[new_numbers[node] + position_shifts[part, ntype]] = True
