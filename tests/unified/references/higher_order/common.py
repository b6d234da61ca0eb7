"""What the references of several topics of this family are written with."""

import networkx as nx
import torch


def layers(p, function=torch.relu):
    """Each layer's weights, and its closing activation."""
    return [(p.under("stack.0"), function), (p.under("stack.1"), lambda x: x)]


def simple(s):
    graph = nx.Graph([(u, v) for u, v in s.index.T.tolist() if u != v])
    graph.add_nodes_from(range(len(s)))
    return graph


def encode(p, x, number=0):
    """The encoder's linear map, without any activation."""
    return p.linear(f"encoders.{number}.map", x) + p[f"encoders.{number}.activation.bias"]


def update_mlp(p, x, norm=False):
    """The two linear maps of the update `mlp`, without the closing activation."""
    hidden = p.linear("first", x) + p["inner.bias"]
    hidden = p.norm("inner.norm", hidden) if norm else hidden
    return p.linear("second", hidden.relu()) + p["outer.bias"]


def softmax_within(mask, scores):
    """The softmax of each row over the entries that `mask` has. A row without any is zero."""
    return torch.where(mask != 0, scores, -1e30).softmax(-1) * (mask != 0)
