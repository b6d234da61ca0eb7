"""Lays out the subgraph of a prediction's top edges, with the seeds on the left and a column for each hop."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from launch.analysis.attribution.examples import Node, read_user_id
from launch.analysis.attribution.user_edges import UserEdges
from sampling.data.shards import ShardedGraph

BOX_WIDTH = 150
BOX_HEIGHT = 34
_COLUMN_WIDTH = 290
_NARROW_COLUMN_WIDTH = 230  # with more than three columns
_ROW_HEIGHT = 46
_BULGE = 55  # of a line between two nodes of one column
_MOST_EDGES = 40


@dataclass
class Box:
    id: Any
    ntype: str
    is_seed: bool
    x: float
    y: float
    """This and `x` are of the middle of its left side."""


@dataclass
class Line:
    """All the edges that are shown between two nodes."""

    path: str
    ranks: list[int]
    """Their places in the list of edges, from 1. A line without any only joins others to a seed."""
    effect: float
    thickness: float
    label_x: float
    label_y: float


@dataclass
class Picture:
    boxes: list[Box]
    lines: list[Line]
    width: float
    height: float


def draw_subgraph(
    store: ShardedGraph, edges: UserEdges, effects: np.ndarray, top_edges: list[int], seeds: list[Node]
) -> Picture | None:
    """Shows the top edges, and a shortest path from each to a seed. With no seeds, the first edge's end is the root."""
    top_edges = top_edges[:_MOST_EDGES]
    if not top_edges:
        return None
    roots = [store.type_offsets[ntype] + node for ntype, node in seeds or edges.get_ends(top_edges[0])[1:]]
    numbers, rows = np.unique(np.r_[roots, edges.number_ends().ravel()], return_inverse=True)
    root_rows = list(dict.fromkeys(rows[: len(roots)].tolist()))
    ends = rows[len(roots) :].reshape(-1, 2)
    parents = _find_parents(ends, np.abs(effects), root_rows, len(numbers))

    # The shown nodes form a forest, in which each one's children are in order of importance.
    children = defaultdict[int, list[int]](list)
    shown = set(root_rows)
    for row in ends[top_edges].ravel().tolist():
        while row not in shown:
            shown.add(row)
            if parents[row] < 0:
                root_rows.append(row)
                break
            children[parents[row]].append(row)
            row = parents[row]
    places = _place_forest(root_rows, children)

    num_columns = 1 + max(column for column, _ in places.values())
    column_width = _COLUMN_WIDTH if num_columns <= 3 else _NARROW_COLUMN_WIDTH
    boxes = {}
    for row, (column, level) in places.items():
        ((ntype, (node,)),) = (own for own in store.split_by_type(numbers[row : row + 1]).items() if len(own[1]))
        user_id = read_user_id(store, store.nodes(ntype), node)
        boxes[row] = Box(user_id, ntype, (ntype, node) in seeds, column * column_width, (level + 0.5) * _ROW_HEIGHT)

    ranks: dict[frozenset[int], list[int]] = {frozenset((row, child)): [] for row in shown for child in children[row]}
    for rank, number in enumerate(top_edges, 1):
        ranks.setdefault(frozenset(ends[number].tolist()), []).append(rank)
    sums = {pair: sum(float(effects[top_edges[rank - 1]]) for rank in own) for pair, own in ranks.items()}
    largest = max(map(abs, sums.values())) or 1
    lines = [_draw_line([boxes[row] for row in pair], ranks[pair], sums[pair], largest) for pair in ranks]

    width = (num_columns - 1) * column_width + BOX_WIDTH + _BULGE + BOX_HEIGHT
    height = max(box.y for box in boxes.values()) + _ROW_HEIGHT / 2
    return Picture(list(boxes.values()), lines, width, height)


def _find_parents(ends: np.ndarray, importances: np.ndarray, roots: list[int], num_nodes: int) -> list[int]:
    """Returns each node's next step towards a root, or a negative number. Of equal paths it takes the stronger."""
    order = np.argsort(-importances, kind="stable")
    pairs, strongest = np.unique(np.sort(ends[order], axis=1), axis=0, return_index=True)
    lengths = 1 - 0.01 * importances[order][strongest].astype(np.float64) / importances.max()
    graph = csr_array((lengths, tuple(pairs.T.astype(np.int32))), shape=(num_nodes, num_nodes))
    return dijkstra(graph, directed=False, indices=roots, return_predecessors=True, min_only=True)[1].tolist()


def _place_forest(roots: list[int], children: dict[int, list[int]]) -> dict[int, tuple[int, float]]:
    """Returns each node's column and row. Leaves take the rows in turn, and a parent lies midway between its own."""
    places: dict[int, tuple[int, float]] = {}
    num_leaves = 0

    def place(node: int, column: int) -> float:
        nonlocal num_leaves
        rows = [place(child, column + 1) for child in children[node]]
        if not rows:
            rows = [num_leaves]
            num_leaves += 1
        places[node] = column, (rows[0] + rows[-1]) / 2
        return places[node][1]

    for root in roots:
        place(root, 0)
    return places


def _draw_line(boxes: list[Box], ranks: list[int], effect: float, largest: float) -> Line:
    first, *_, last = sorted([*boxes, boxes[0]], key=lambda box: (box.x, box.y))
    start_x = first.x + BOX_WIDTH
    if first.x == last.x:
        spread = BOX_HEIGHT / 4 if first is last else 0
        bend_x = start_x + _BULGE
        points = [(start_x, first.y - spread), (bend_x, first.y - 3 * spread)]
        points += [(bend_x, last.y + 3 * spread), (start_x, last.y + spread)]
        t = 0.5
    else:
        middle_x = (start_x + last.x) / 2
        points = [(start_x, first.y), (middle_x, first.y), (middle_x, last.y), (last.x, last.y)]
        t = 0.82  # Lines fan out, so near their right ends they lie apart.

    label_x, label_y = np.array([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]) @ np.array(points)
    path = "M{} C{} {} {}".format(*(f"{x:.1f},{y:.1f}" for x, y in points))
    return Line(path, ranks, effect, 1.5 + 6.5 * abs(effect) / largest, label_x, label_y)
