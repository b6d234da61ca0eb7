"""Gives a whole graph other edges between the same nodes: as functions, and as the classes of `model.rewire`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unified.errors import LayerError
from unified.graph import EXPANDER, Graph, RelationKey, Schema
from unified.graph.adjacency import Adjacency, offsets_of
from unified.graph.matrices import adjacency_matrices, inverse_degrees
from unified.graph.paths import find_relation
from unified.operations.local_diffusion import push_pagerank, spread_heat
from unified.slots.registry import Count, Length, Registry

Share = Annotated[float, Field(gt=0, le=1)]


def _whole(graph: Graph) -> Graph:
    graph.require_whole("rewiring")
    return graph


def _with_edges(graph: Graph, src: Tensor, dst: Tensor, weight: Tensor | None = None) -> Graph:
    count = graph.num_dst[graph.ntype]
    edges = Adjacency.of(src, dst, count, count, weight=weight)
    return replace(graph, relations={next(iter(graph.relations)): edges}, undirected=False)


def drop_edges(graph: Graph, rate: float) -> Graph:
    """Leaves out each edge with this probability. Degrees are those of what is left."""
    relations = {}
    for key, edges in _whole(graph).relations.items():
        kept = torch.rand(len(edges.sources), device=edges.sources.device) >= rate
        data = {name: values[kept] for name, values in edges.data.items()}
        relations[key] = Adjacency.of(edges.sources[kept], edges.targets[kept], edges.num_src, edges.num_dst, **data)
    return replace(graph, relations=relations, undirected=False)


def diffusion(graph: Graph, alpha: float = 0.15, top: int = 32) -> Graph:
    """Joins each node to the `top` largest entries of its row of alpha (I - (1 - alpha) A_hat)^-1.

    The entries become the edges' weights, scaled so that those into a node sum to 1.
    """
    sources = [graph.edges.sources[:0]]
    targets = [graph.edges.sources[:0]]
    weights = [graph.edges.in_degree[:0].float()]
    start = 0
    for matrix in adjacency_matrices(graph, graph.edges.with_loops, "diffusion"):
        scale = inverse_degrees(matrix, 0.5)
        identity = torch.diag(torch.ones_like(scale))
        pagerank = alpha * torch.linalg.inv(identity - (1 - alpha) * scale[:, None] * matrix * scale)
        largest, columns = pagerank.topk(min(top, len(pagerank)), 1)
        dst, place = (largest > 1e-12).nonzero().T
        sources.append(start + columns[dst, place])
        targets.append(start + dst)
        weights.append((largest / largest.sum(1, keepdim=True))[dst, place].float())
        start += len(pagerank)
    return _with_edges(graph, torch.cat(sources), torch.cat(targets), torch.cat(weights))


def nearby(graph: Graph, radius: float = torch.inf, nearest: int | None = None) -> Graph:
    """Joins each node to the others of its graph within the `radius`, or to the `nearest` few of those."""
    from scipy.spatial import KDTree

    pos = _whole(graph).positions("a radius or nearest-neighbour graph")
    points = pos.detach().cpu().double()
    segments = graph.segments(graph.ntype)
    if segments.sizes is not None and len(points):  # One more dimension sets the graphs far apart.
        extent = float((points.amax(0) - points.amin(0)).norm()) + 1
        radius = min(radius, extent)
        points = torch.cat([points, 2 * extent * segments.index.cpu()[:, None]], 1)
    tree = KDTree(points.numpy())
    if nearest is None:
        pairs = torch.from_numpy(tree.query_pairs(radius, output_type="ndarray")).T
        src, dst = torch.cat([pairs, pairs.flip(0)], 1)
    else:
        _, numbers = tree.query(points.numpy(), range(1, nearest + 2), distance_upper_bound=radius * (1 + 1e-12))
        near = torch.from_numpy(numbers)
        others = (near != torch.arange(len(near))[:, None]) & (near < len(near))
        dst, place = (others & (others.cumsum(1) <= nearest)).nonzero().T
        src = near[dst, place]
    return _with_edges(graph, src.to(pos.device), dst.to(pos.device))


def with_expander(graph: Graph, cycles: int = 2, seed: int = 0) -> Graph:
    """Adds the relation "expander": random cycles through all the nodes of each graph, both ways round."""
    count = _whole(graph).edges.num_dst
    ntype = graph.ntype
    generator = torch.Generator().manual_seed(seed)
    segments = graph.small_graphs(count, "an expander")
    assert segments.sizes is not None
    index = segments.index
    places = torch.arange(count, device=segments.index.device)
    starts = offsets_of(segments.sizes)[index]
    following = starts + (places - starts + 1) % segments.sizes[index]
    ends = []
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
    """Makes a relation for each name, with one edge between each two nodes that a walk along its relations joins."""

    def compose(earlier: Adjacency, later: Adjacency) -> Adjacency:
        last, first = later.walks_after(earlier)
        count = max(earlier.num_src, 1)
        pairs = (later.targets[last] * count + earlier.sources[first]).unique()
        return Adjacency.of(pairs % count, pairs // count, earlier.num_src, later.num_dst)

    relations = {}
    for name, path in paths.items():
        key = _key_of_path(name, path, list(_whole(graph).relations))
        relations[key] = reduce(compose, [graph.relations[step] for step in path])
    return replace(graph, relations=relations, undirected=False)


def _key_of_path(name: str, path: Sequence[RelationKey], relations: Sequence[RelationKey]) -> RelationKey:
    if not path or any(key not in relations for key in path) or any(a[2] != b[0] for a, b in pairwise(path)):
        raise LayerError(f"the meta-path {name!r} is not a chain of the graph's relations")
    return path[0][0], name, path[-1][2]


class Rewiring:
    """Maps a whole graph to one with other edges, before a model's first layer. A subclass gives `__call__`.

    It is built with the `schema` of the given graphs, and sets `self.schema` to that of its results. Keyword-only
    arguments are its options.
    """

    needs: frozenset[str] = frozenset()
    """What it reads of a graph, as `Filling.needs` names it."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    def __call__(self, graph: Graph) -> Graph:
        raise NotImplementedError


REWIRINGS = Registry("a rewiring", Rewiring)


def _with_one_relation(schema: Schema, name: str, edge_width: int) -> Schema:
    if len(schema.node_types) > 1:
        raise LayerError(f"model.rewire={name} is for graphs of one node type; `meta_paths` takes several")
    return replace(schema, relations=schema.relations[:1], edge_width=edge_width)


@REWIRINGS.register("nearby")
class Nearby(Rewiring):
    """Joins each node to the others of its graph within the `radius`, or to the `nearest` few of those."""

    needs = frozenset({"positions"})

    def __init__(self, schema: Schema, *, radius: Length | None = None, nearest: Count | None = None) -> None:
        super().__init__(_with_one_relation(schema, "nearby", edge_width=0))
        if not schema.dimensions:
            raise LayerError("model.rewire=nearby needs the nodes' positions, and the graph has none")
        if radius is None and nearest is None:
            raise LayerError("model.rewire=nearby needs a `radius` or `nearest`, as in {name: nearby, nearest: 8}")
        self.radius = torch.inf if radius is None else radius
        self.nearest = nearest

    def __call__(self, graph: Graph) -> Graph:
        return nearby(graph, self.radius, self.nearest)


@REWIRINGS.register("diffusion")
class Diffusion(Rewiring):
    """Joins each node to the `top` others by personalised PageRank at the teleport `alpha`, which weighs the edges."""

    def __init__(self, schema: Schema, *, alpha: Share = 0.15, top: Count = 32) -> None:
        super().__init__(_with_one_relation(schema, "diffusion", edge_width=1))
        self.alpha = alpha
        self.top = top

    def __call__(self, graph: Graph) -> Graph:
        key = ("diffusion", self.alpha, self.top)
        relations = graph.edges.cached(key, lambda: diffusion(graph, self.alpha, self.top).relations)
        return replace(graph, relations=relations, undirected=False)


class _LocalDiffusion(Rewiring):
    """A diffusion that is followed outwards from each node, so that no dense matrix is formed."""

    def __init__(self, schema: Schema, name: str, *options: float) -> None:
        super().__init__(_with_one_relation(schema, name, edge_width=1))
        self.key = (name, *options)

    def diffuse(self, edges: Adjacency) -> Adjacency:
        raise NotImplementedError

    def __call__(self, graph: Graph) -> Graph:
        edges = _whole(graph).edges.cached(self.key, lambda: self.diffuse(graph.edges))
        return replace(graph, relations={next(iter(graph.relations)): edges}, undirected=False)


@REWIRINGS.register("pagerank")
class PushedPageRank(_LocalDiffusion):
    """Keeps the `top` entries of each row of alpha (I - (1 - alpha) D^-1 A)^-1 as the weights of a node's in-edges.

    Mass below `epsilon` for each edge of a node is pushed no further, so the time grows linearly with the graph.
    """

    def __init__(self, schema: Schema, *, alpha: Share = 0.25, top: Count = 32, epsilon: Share = 1e-4) -> None:
        super().__init__(schema, "pagerank", alpha, top, epsilon)
        self.alpha = alpha
        self.top = top
        self.epsilon = epsilon

    def diffuse(self, edges: Adjacency) -> Adjacency:
        return push_pagerank(edges, self.alpha, self.top, self.epsilon)


@REWIRINGS.register("heat")
class HeatKernel(_LocalDiffusion):
    """Keeps the `top` entries of each row of exp(time (A_hat - I)), scaled to sum to 1, as a node's in-edges.

    Mass below `epsilon` for each edge of a node is spread no further, so the time grows linearly with the graph.
    """

    def __init__(
        self,
        schema: Schema,
        *,
        time: Annotated[float, Field(gt=0, le=100)] = 5.0,
        top: Count = 32,
        epsilon: Share = 1e-4,
    ) -> None:
        super().__init__(schema, "heat", time, top, epsilon)
        self.time = time
        self.top = top
        self.epsilon = epsilon

    def diffuse(self, edges: Adjacency) -> Adjacency:
        return spread_heat(edges, self.time, self.top, self.epsilon)


@REWIRINGS.register("meta_paths")
class MetaPaths(Rewiring):
    """Replaces the relations by `paths`, which maps each new relation's name to the relations that it walks along.

    A relation is given by its name or, where several share one, as source type, name and destination type with `__`
    between them.
    """

    def __init__(self, schema: Schema, *, paths: Annotated[dict[str, list[str]], Field(min_length=1)]) -> None:
        # In the order of their names, which a saved config keeps whatever order its keys were given in.
        self.paths = {
            name: [find_relation(step, schema, "model.rewire") for step in paths[name]] for name in sorted(paths)
        }
        keys = tuple(_key_of_path(name, path, schema.relations) for name, path in self.paths.items())
        super().__init__(replace(schema, relations=keys, edge_width=0))

    def __call__(self, graph: Graph) -> Graph:
        return meta_paths(graph, self.paths)
