"""Each of these returns a whole graph with the same nodes and other edges."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor

from unified.errors import LayerError
from unified.graph import EXPANDER, Graph, RelationKey
from unified.graph.adjacency import Adjacency, offsets_of
from unified.graph.matrices import inverse_sums, matrices


def _whole(graph: Graph) -> Graph:
    graph.require_whole("rewiring")
    return graph


def _with_edges(graph: Graph, src: Tensor, dst: Tensor, weight: Tensor | None = None) -> Graph:
    count = graph.num_dst[graph.kind]
    edges = Adjacency.of(src, dst, count, count, weight=weight)
    return replace(graph, relations={next(iter(graph.relations)): edges}, undirected=False)


def drop_edges(graph: Graph, rate: float) -> Graph:
    """Leaves out each edge with this chance. Degrees are those of what is left."""
    relations = {}
    for key, edges in _whole(graph).relations.items():
        kept = torch.rand(len(edges.sources), device=edges.sources.device) >= rate
        data = {name: values[kept] for name, values in edges.data.items()}
        relations[key] = Adjacency.of(edges.sources[kept], edges.targets[kept], edges.num_src, edges.num_dst, **data)
    return replace(graph, relations=relations, undirected=False)


def diffusion(graph: Graph, alpha: float = 0.15, top: int = 32) -> Graph:
    """Each node hears the `top` largest entries of its row of alpha (I - (1 - alpha) A_hat)^-1, scaled to sum to 1."""
    found, start = [], 0
    for matrix in matrices(graph, graph.edges.with_loops, "diffusion"):
        scale = inverse_sums(matrix, 0.5)
        spread = alpha * torch.linalg.inv(
            torch.diag(torch.ones_like(scale)) - (1 - alpha) * scale[:, None] * matrix * scale
        )
        weights, sources = spread.topk(min(top, len(spread)), 1)
        dst, place = (weights > 1e-12).nonzero().T
        found.append(
            (start + sources[dst, place], start + dst, (weights / weights.sum(1, keepdim=True))[dst, place].float())
        )
        start += len(spread)
    return _with_edges(graph, *map(torch.cat, zip(*found, strict=True)))


def nearby(graph: Graph, radius: float = torch.inf, nearest: int | None = None) -> Graph:
    """Each node hears the others of its graph within the `radius`, or the `nearest` few of those."""
    from scipy.spatial import KDTree

    pos = _whole(graph).positions("a radius or nearest-neighbour graph")
    points, sizes = pos.detach().cpu().double(), graph.segments(graph.kind).sizes
    if sizes is not None and len(points):  # One more dimension sets the graphs far apart.
        reach = float((points.amax(0) - points.amin(0)).norm()) + 1
        radius, points = (
            min(radius, reach),
            torch.cat([points, 2 * reach * graph.segments(graph.kind).index.cpu()[:, None]], 1),
        )
    tree = KDTree(points.numpy())
    if nearest is None:
        pairs = torch.from_numpy(tree.query_pairs(radius, output_type="ndarray")).T
        src, dst = torch.cat([pairs, pairs.flip(0)], 1)
    else:
        near = torch.from_numpy(
            tree.query(points.numpy(), range(1, nearest + 2), distance_upper_bound=radius * (1 + 1e-12))[1]
        )
        others = (near != torch.arange(len(near))[:, None]) & (near < len(near))
        dst, place = (others & (others.cumsum(1) <= nearest)).nonzero().T
        src = near[dst, place]
    return _with_edges(graph, src.to(pos.device), dst.to(pos.device))


def with_expander(graph: Graph, cycles: int = 2, seed: int = 0) -> Graph:
    """Adds the relation "expander": random cycles through all the nodes of each graph, both ways round."""
    count, ntype, generator = _whole(graph).edges.num_dst, graph.kind, torch.Generator().manual_seed(seed)
    segments = graph.small_graphs(count, "an expander")
    assert segments.sizes is not None
    index, places = segments.index, torch.arange(count, device=segments.index.device)
    starts = offsets_of(segments.sizes)[index]
    following, ends = starts + (places - starts + 1) % segments.sizes[index], []
    for _ in range(cycles):
        order = torch.randperm(count, generator=generator).to(index.device)
        order = order[index[order].argsort(stable=True)]
        ends += [torch.stack([order, order[following]]), torch.stack([order[following], order])]
    edges = Adjacency.of(*torch.cat(ends, 1), count, count)  # type: ignore[call-arg]
    return replace(graph, relations={**graph.relations, (ntype, EXPANDER, ntype): edges})


def with_hyperedges(graph: Graph, nodes: Tensor, hyperedges: Tensor) -> Graph:
    """For the domain `hyperedges`: node `nodes[i]` is in the hyperedge numbered `hyperedges[i]`."""
    count = int(hyperedges.max()) + 1 if len(hyperedges) else 0
    return replace(graph, lifted={"members": Adjacency.of(nodes, hyperedges, _whole(graph).edges.num_dst, count)})


def meta_paths(graph: Graph, paths: Mapping[str, Sequence[RelationKey]]) -> Graph:
    """A relation for each name, which joins once each two nodes that a walk along its relations joins."""

    def joined(earlier: Adjacency, later: Adjacency) -> Adjacency:
        (last, first), count = later.then(earlier), max(earlier.num_src, 1)
        pairs = (later.targets[last] * count + earlier.sources[first]).unique()
        return Adjacency.of(pairs % count, pairs // count, earlier.num_src, later.num_dst)

    for name, path in paths.items():
        if not path or any(key not in graph.relations for key in path) or any(a[2] != b[0] for a, b in pairwise(path)):
            raise LayerError(f"the meta-path {name!r} is not a chain of the graph's relations")
    relations = {
        (p[0][0], name, p[-1][2]): reduce(joined, map(_whole(graph).relations.__getitem__, p))
        for name, p in paths.items()
    }
    return replace(graph, relations=relations, undirected=False)
