"""Small graphs in float64, both as plain tensors for the references and as the layers take them."""

import importlib.util
from dataclasses import dataclass, replace
from functools import cached_property

import pytest
import torch
from torch import Tensor, nn

from unified import ZOO, Adjacency, Graph, Model, ModelConfig

WIDTH, HEADS = 8, 2
RELATIONS = [("a", "x", "b"), ("b", "rev_x", "a"), ("a", "y", "a"), ("b", "z", "a")]
needs_dgl = pytest.mark.skipif(not importlib.util.find_spec("dgl"), reason="DGL is not installed")
BACKENDS = ["native", pytest.param("dgl", marks=needs_dgl)]


@dataclass
class Sample:
    """Typed samples number the nodes of type a before those of type b, and give each edge's relation."""

    x: Tensor
    src: Tensor
    dst: Tensor
    feat: Tensor | None = None
    pos: Tensor | None = None
    batch: Tensor | None = None
    relation: Tensor | None = None
    is_b: Tensor | None = None
    expander: Tensor | None = None

    def __len__(self):
        return len(self.x)

    @cached_property
    def index(self):
        return torch.stack([self.src, self.dst])

    def matrix(self, relation=None):
        """A[i, j] counts the edges from j to i."""
        kept = slice(None) if relation is None else self.relation == relation
        ends = self.dst[kept], self.src[kept]
        return torch.zeros(len(self), len(self)).double().index_put(ends, torch.tensor(1.0).double(), accumulate=True)

    def by_type(self, rows):
        return rows if self.is_b is None else {"a": rows[~self.is_b], "b": rows[self.is_b]}

    def joined(self, result):
        """The inverse of `by_type`."""
        if self.is_b is None:
            return result
        return torch.cat([result["a"], result["b"]])[self.is_b.long().argsort(stable=True).argsort()]

    @cached_property
    def neighbourhoods(self):
        """The distinct pairs of a node and itself or a neighbour."""
        pairs = torch.cat([self.index, self.index.flip(0), torch.arange(len(self)).expand(2, -1)], 1)
        return torch.stack(torch.unravel_index((pairs[0] * len(self) + pairs[1]).unique(), (len(self), len(self))))

    @cached_property
    def triplets(self):
        """The pairs of edges k -> j and j -> i, with k not i."""
        return ((self.dst[:, None] == self.src) & (self.src[:, None] != self.dst)).nonzero().T

    @cached_property
    def typed_edges(self):
        own = torch.where(self.is_b, self.is_b.cumsum(0), (~self.is_b).cumsum(0)) - 1
        return {key: own[self.index[:, self.relation == r]] for r, key in enumerate(RELATIONS)}

    def graph(self):
        if self.is_b is not None:
            counts = {kind: len(rows) for kind, rows in self.by_type(self.x).items()}
            relations = {}
            for r, (key, ends) in enumerate(self.typed_edges.items()):
                feat = None if self.feat is None else self.feat[self.relation == r]
                relations[key] = Adjacency.of(*ends, counts[key[0]], counts[key[2]], feat=feat)
            return Graph.of(counts, relations, batch=None if self.batch is None else self.by_type(self.batch))
        graph = Graph.from_edges(self.src, self.dst, len(self), feat=self.feat, pos=self.pos, batch=self.batch)
        if self.expander is not None:
            graph.relations["node", "expander", "node"] = Adjacency.of(*self.expander, len(self), len(self))
        return graph

    def run(self, module):
        return self.joined(module(self.graph(), self.by_type(self.x)))

    def relabelled(self, order):
        """Node i of the result is node order[i]. The edges are shuffled too."""
        new, edges = order.argsort(), torch.randperm(len(self.src))
        nodes = {name: value[order] for name in ("x", "pos", "is_b") if (value := getattr(self, name)) is not None}
        data = {name: value[edges] for name in ("feat", "relation") if (value := getattr(self, name)) is not None}
        expander = None if self.expander is None else new[self.expander]
        return replace(self, src=new[self.src[edges]], dst=new[self.dst[edges]], expander=expander, **nodes, **data)

    def without_edges(self):
        names = [name for name in ("src", "dst", "feat", "relation") if getattr(self, name) is not None]
        return replace(self, **{name: getattr(self, name)[:0] for name in names})


def batched(*samples):
    starts = torch.tensor([0, *map(len, samples)]).cumsum(0)

    def joined(name, shifted=False, dim=0):
        parts = [getattr(sample, name) for sample in samples]
        return (
            None
            if parts[0] is None
            else torch.cat([p + s if shifted else p for p, s in zip(parts, starts, strict=False)], dim)
        )

    plain = {name: joined(name) for name in ("x", "feat", "pos", "relation", "is_b")}
    ends = {"src": joined("src", True), "dst": joined("dst", True), "expander": joined("expander", True, 1)}
    return Sample(**plain, **ends, batch=torch.repeat_interleave(starts.diff()))


def sample(name, nodes=14, edges=44, width=WIDTH, loops=True):
    """Directed, with parallel and opposite edges, single self-loops, a node with no in-edges and an isolated one."""
    src, dst = torch.randint(nodes - 1, (edges,)), torch.randint(max(nodes - 2, 1), (edges,))
    src, dst, looped = src[src != dst], dst[src != dst], torch.arange(min(nodes - 2, 2) * loops)
    src, dst = torch.cat([src, src[:3], looped]), torch.cat([dst, dst[:3], looped])
    found = Sample(torch.randn(nodes, width).double(), src, dst)
    if ZOO[name].family == "heterogeneous":
        is_b = torch.arange(nodes) >= nodes // 2
        relation = torch.tensor([[2, 0], [1, -1]])[is_b[src].long(), is_b[dst].long()]
        relation[(relation == 1) & (torch.rand(len(src)) < 0.5)] = 3
        return replace(
            found, src=src[relation >= 0], dst=dst[relation >= 0], relation=relation[relation >= 0], is_b=is_b
        )
    expander = torch.randint(nodes, (2, nodes)) if name == "exphormer" else None
    return replace(found, feat=torch.randn(len(src), 3).double(), pos=torch.randn(nodes, 3).double(), expander=expander)


def randomized(module, std=0.4):
    for parameter in module.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=std)
    return module.double().eval()


def model_for(name, given, **settings):
    config = ModelConfig(**{"name": name, "hidden": WIDTH, "heads": HEADS} | settings)
    return Model(config, given.x.shape[1], 3, given.graph().schema).double().eval()


class Weights:
    """A module's parameters and buffers by dotted name, and the few maps that references write with them."""

    def __init__(self, module, prefix="", width=WIDTH, heads=HEADS):
        self.module, self.prefix, self.width, self.heads, self.share = module, prefix, width, heads, width // heads
        named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
        self.tensors = {name.removeprefix(prefix): tensor for name, tensor in named if name.startswith(prefix)}

    def __getitem__(self, name):
        return self.tensors[name]

    def under(self, prefix):
        return Weights(self.module, f"{self.prefix}{prefix}.", self.width, self.heads)

    def renamed(self, **prefixes):
        """Everything under each of our prefixes, under the oracle's. Two underscores stand for a dot."""
        return {
            f"{theirs.replace('__', '.')}.{name}": tensor
            for theirs, ours in prefixes.items()
            for name, tensor in self.under(ours).tensors.items()
        }

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def mlp(self, name, x, function=torch.relu):
        return self.linear(f"{name}.2", function(self.linear(f"{name}.0", x)))

    def norm(self, name, x):
        centred = x - x.mean(-1, keepdim=True)
        return (
            centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self[f"{name}.weight"]
            + self[f"{name}.bias"]
        )
