"""The references of `unified.zoo.spatial.deep`."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.functional import elu

from tests.unified.references.common import (
    SENT,
    by_rows,
    call,
    dgl_graph,
    renormalized,
)
from tests.unified.references.registry import oracle, transcription
from tests.unified.references.spatial.common import each_layer, encoded


@oracle(of="model")
def ggnn(p, s):
    """The oracle has a matrix for each step, where the paper has one for all."""
    own = p.under("stack.0")
    weights = {"weight": own[SENT].T.expand(2, -1, -1)} | own.renamed(rnn="update.cell")
    return call(pyg.GatedGraphConv(p.width, 2), weights, encoded(p, s).relu(), s.index)


@oracle()
def gcnii(p, s):
    return call(
        pyg.GCN2Conv(p.width, 0.1, 0.5, 1), {"weight1": p["update.map.weight"].T}, s.x, s.x.flip(1), s.index
    ).relu()


@oracle(of="model", settings={"layers": 3})
def deepergcn(p, s):
    """The first convolution is bare, the others are in the oracle's `res+` blocks, and a norm and relu close it."""
    layers = each_layer(p)

    def convolve(own, x):
        conv = pyg.GENConv(p.width, p.width, learn_t=True, norm="layer", bias=True, edge_dim=3)
        weights = own.renamed(
            mlp__0="update.first", mlp__1="update.inner.norm", mlp__4="update.second", lin_edge="message.0.edge"
        )
        weights |= {"mlp.0.bias": own["update.inner.bias"], "aggr_module.t": own["propagation.0.sharpness"][None]}
        return call(conv, weights, x, s.index, s.feat)

    x = convolve(layers[0], encoded(p, s).relu())
    for before, own in pairwise(layers):
        x = pyg.DeepGCNLayer(partial(convolve, own), partial(before.norm, "update.norm"), torch.relu)(x)
    return layers[-1].norm("update.norm", x).relu()


@oracle(of="model", settings={"layers": 4})
def revgnn(p, s):
    class Group(nn.Module):
        def __init__(self, own):
            super().__init__()
            self.own = own

        def forward(self, x, index):
            weights = {"lin.weight": self.own[SENT], "bias": self.own["update.bias"]}
            return call(
                pyg.GCNConv(p.width // 2, p.width // 2), weights, self.own.norm("message.0.norm", x).relu(), index
            )

    x, groups = encoded(p, s).relu(), nn.ModuleList(map(Group, each_layer(p)))
    for block in (groups[:2], groups[2:]):
        x = pyg.GroupAddRev(block, disable=True)(x, s.index)
    return x


@oracle(of="model")
def adgn(p, s):
    own = p.under("stack.0")
    conv = pyg.AntiSymmetricConv(p.width, num_iters=2, epsilon=1.0, gamma=0.1)
    weights = {"W": own["update.weight"], "bias": own["update.bias"], "phi.lin.weight": own[SENT]}
    return call(conv, weights, encoded(p, s).relu(), s.index)


@oracle(of="model", package="dgl")
def twirls(p, s):
    """The oracle's own steps, with its attention before each of the last two."""
    from dgl.nn.pytorch.conv.twirlsconv import Attention, PropagateNoPrecond

    graph = dgl_graph(s)[1].remove_self_loop().add_self_loop()
    graph.edata["w"] = s.x.new_ones(graph.num_edges())
    graph.ndata["deg"] = graph.in_degrees().to(s.x)
    y = x = encoded(p, s).relu()
    for step in range(4):
        graph = Attention(tau=0.2, T=-1, p=1)(graph, y) if step >= 2 else graph
        y = PropagateNoPrecond()(graph, y, x, alp=0.2, lam=4)
    return y


@transcription(of="model", loops=False)
def ordered_gnn(p, s):
    x, gate = encoded(p, s).relu(), 0
    for own in each_layer(p):
        message = by_rows(s.matrix()) @ x
        gate = gate + (1 - gate) * own.linear("update.split", torch.cat([x, message], 1)).softmax(1).cumsum(1)
        kept = gate.repeat_interleave(4, 1)
        x = own.norm("update.norm", kept * x + (1 - kept) * message)
    return x


@transcription(of="model")
def graphcon(p, s):
    x = y = encoded(p, s).relu()
    for own in each_layer(p):
        y = y + (renormalized(s) @ own.linear("message.0.map", x) + own["update.force.bias"]).relu() - x - 0.5 * y
        x = x + y
    return x


@transcription(of="model")
def gradient_gating(p, s):
    own, x = p.under("stack.0"), encoded(p, s).relu()
    for _ in range(2):
        proposed = (renormalized(s) @ own.linear("message.0.map", x) + own["update.bias"]).relu()
        z = (renormalized(s) @ own.linear("message.1.map", x)).relu()
        rates = (by_rows(s.matrix())[..., None] * (z[None] - z[:, None]).abs() ** 2).sum(1).tanh()
        x = (1 - rates) * x + rates * proposed
    return x


@transcription(
    loops=False, adapt=lambda s: replace(s, src=torch.cat([s.src, s.dst]), dst=torch.cat([s.dst, s.src]), feat=None)
)
def sheaf(p, s):
    """The sheaf Laplacian is delta^T delta, for the coboundary delta of an undirected graph."""
    stalk, identity = p.heads, torch.eye(len(s)).double()

    def restrict(node, other):
        entries = p.linear("propagation.0.of_own", s.x[node]) + p.linear("propagation.0.of_other", s.x[other])
        return torch.kron(identity[node][None], entries.tanh().diag())

    coboundary = torch.cat([restrict(u, v) - restrict(v, u) for u, v in s.index.T if u < v])
    laplacian = coboundary.T @ coboundary
    scale = (laplacian.diag() + 1) ** -0.5
    x = s.x.reshape(len(s) * stalk, -1)
    sent = torch.kron(identity, p["message.0.left"]) @ x @ p["message.0.right"].T
    kept = (1 + p["update.eps"].tanh()).repeat(len(s), 1) * x
    return (kept - elu(scale[:, None] * laplacian * scale @ sent)).view_as(s.x)
