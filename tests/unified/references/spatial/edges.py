"""The references of `unified.zoo.spatial.edges`."""

from functools import partial

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.functional import pad
from torch_geometric.utils import scatter

from tests.unified.references.common import (
    BIAS,
    OWN,
    SENT,
    call,
    dgl_graph,
)
from tests.unified.references.registry import import_oracle, oracle, transcription
from tests.unified.references.spatial.common import each_layer, encoded, gin_parts


@oracle()
def gine(p, s):
    mlp, weights = gin_parts(p)
    weights |= p.renamed(lin="message.0.edge")
    return call(pyg.GINEConv(mlp, train_eps=True, edge_dim=3), weights, s.x, s.index, s.feat).relu()


@oracle(of="model")
def mpnn(p, s):
    own, x = p.under("stack.0"), encoded(p, s)
    network = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, p.width * p.width))
    conv = pyg.NNConv(p.width, p.width, network, root_weight=False, bias=False)
    matrices = own[SENT].view(17, p.width, p.width).permute(2, 1, 0).flatten(0, 1)
    weights = own.renamed(nn="message.0.units") | {"nn.2.weight": matrices[:, :16], "nn.2.bias": matrices[:, 16]}
    for _ in range(2):
        x = call(
            nn.GRUCell(p.width, p.width), own.under("update.cell").tensors, call(conv, weights, x, s.index, s.feat), x
        )
    return x


@oracle(of="model")
def gatedgcn(p, s):
    x = encoded(p, s).relu()
    for index, own in enumerate(each_layer(p)):
        dst, src, edge = own["message.0.gate.map.weight"].split([p.width, p.width, 3], 1)
        weights = {"lin_key.weight": torch.cat([dst, edge], 1), "lin_key.bias": own["message.0.gate.map.bias"]}
        weights |= {"lin_query.weight": pad(src, (0, 3)), "lin_query.bias": torch.zeros(p.width).to(s.x)}
        weights |= {"lin_value.weight": pad(own[SENT], (0, 3)), "lin_value.bias": own["message.0.map.bias"]}
        weights |= {"lin_skip.weight": own[OWN], "bias": own[BIAS]}
        change = call(pyg.ResGatedGraphConv(p.width, p.width, edge_dim=3), weights, x, s.index, s.feat)
        x = x + (change if index else change.relu())
    return x


@oracle()
def film(p, s):
    weights = p.renamed(lins__0="message.0.map", films__0="message.0.film", lin_skip="ego.map", film_skip="ego.film")
    return call(pyg.FiLMConv(p.width, p.width), weights, s.x, s.index) + p[BIAS]


@oracle()
def leconv(p, s):
    dst, src = p["message.0.ends.map.weight"].chunk(2, 1)
    weights = {"lin1.weight": src, "lin1.bias": p["message.0.ends.map.bias"], "lin2.weight": -dst}
    return call(
        pyg.LEConv(p.width, p.width), weights | {"lin3.weight": p[OWN], "lin3.bias": p[BIAS]}, s.x, s.index
    ).relu()


@oracle()
def pdn(p, s):
    weights = p.renamed(mlp="propagation.0.map") | {"lin.weight": p[SENT], "bias": p[BIAS]}
    return call(pyg.PDNConv(p.width, p.width, 3, 16), weights, s.x, s.index, s.feat).relu()


@oracle()
def interaction_network(p, s):
    def relate(src, dst, edge, u, batch):
        return p.linear("message.0.rest.1.0", p.linear("message.0.ends.map", torch.cat([dst, src, edge], 1)).relu())

    def update_objects(x, index, effects, u, batch):
        inputs = torch.cat([x, scatter(effects, index[1], dim_size=len(x))], 1)
        return p.linear("update.second", (p.linear("update.first", inputs) + p["update.inner.bias"]).relu()) + p[BIAS]

    return pyg.MetaLayer(relate, update_objects)(s.x, s.index, s.feat)[0].relu()


@oracle(of="model")
def graph_network(p, s):
    def update_edges(own, src, dst, edge, u, batch):
        first = own.linear("message.0.ends.map", torch.cat([dst, src, edge], 1)) + own.linear("message.0.of_graph", u)
        return own.linear("message.0.rest.1", first.relu()).relu()

    def update_nodes(own, x, index, edge, u, batch):
        received = scatter(edge, index[1], dim_size=len(x), reduce="mean")
        return own.mlp("update.of_node", torch.cat([x, received, u[batch]], 1)).relu()

    def update_graph(own, x, index, edge, u, batch):
        return own.mlp("update.of_graph", torch.cat([u[0], x.mean(0), edge.mean(0)])).relu()[None]

    x, edge, u = encoded(p, s), s.feat, s.x.new_zeros(1, p.width)
    for own in (p.under("stack.0"), p.under("stack.1")):
        block = pyg.MetaLayer(*(partial(update, own) for update in (update_edges, update_nodes, update_graph)))
        x, edge, u = block(x, s.index, edge, u, torch.zeros(len(s), dtype=torch.long))
    return torch.cat([x, u.expand_as(x)], 1)


@transcription(of="model")
def neural_fp(p, s):
    x, fingerprint = encoded(p, s), 0
    for own in each_layer(p):
        by_degree = torch.cat([own[SENT], own["message.0.edge.weight"]], 1).chunk(5)
        rows = []
        for atom in range(len(s)):
            bonds = s.dst == atom
            neighbours = torch.cat([x[s.src[bonds]], s.feat[bonds]], 1)
            rows.append(own.linear("update.own", x[atom]) + by_degree[min(len(neighbours), 5) - 1] @ neighbours.sum(0))
        x = torch.stack(rows).relu()
        fingerprint = fingerprint + own.linear("update.index", x).softmax(1)
    return fingerprint


@transcription(of="model")
def dmpnn(p, s):
    start, step, atoms = each_layer(p)
    follows = ((s.src[:, None] == s.dst) & (s.dst[:, None] != s.src)).to(s.x)  # v -> w follows k -> v unless k is w.
    bonds = first = start.linear("message.0.map", torch.cat([s.x[s.src], s.feat], 1)).relu()
    for _ in range(2):
        bonds = (first + step.linear("message.0.map", follows @ bonds)).relu()
    received = (torch.arange(len(s))[:, None] == s.dst).to(s.x) @ bonds
    states = (atoms.linear("update.first", torch.cat([s.x, received], 1)) + atoms["update.inner.bias"]).relu()
    return atoms.linear("update.second", states) + atoms[BIAS]


@transcription(of="model", settings={"layers": 3}, finish=torch.relu)
def weave(p, s):
    atoms, pairs = s.x, s.feat
    at_atom = (torch.arange(len(s))[:, None] == s.dst).to(s.x)

    def of_ends(own, first, second):
        return (own.linear("message.0.of_first", first) + own.linear("message.0.of_second", second)).relu()

    for index, own in enumerate(each_layer(p)):
        pair_to_atom = at_atom @ own.linear("message.0.to_node.0", pairs).relu()
        atom_to_atom = own.linear("message.1.map", atoms).relu()
        if index < 2:
            atom_to_pair = of_ends(own, atoms[s.src], atoms[s.dst]) + of_ends(own, atoms[s.dst], atoms[s.src])
            pair_to_pair = own.linear("message.0.of_edge.0", pairs).relu()
            pairs = own.linear("message.0.to_edge.0", torch.cat([pair_to_pair, atom_to_pair], 1)).relu()
        atoms = (own.linear("update.map", torch.cat([pair_to_atom, atom_to_atom], 1)) + own[BIAS]).relu()
    return atoms


@oracle(of="model", package="dgllife")
def wln(p, s):
    step, last = each_layer(p)
    weights = {
        "project_concatenated_messages.0.weight": torch.cat([step[SENT], step["message.0.edge.weight"]], 1),
        "project_concatenated_messages.0.bias": step["message.0.map.bias"],
        "get_new_node_feats.0.weight": torch.cat([step[OWN], step["update.map.weight"]], 1),
        "get_new_node_feats.0.bias": step[BIAS],
    }
    weights |= last.renamed(
        project_edge_messages="message.0.edge", project_node_messages="message.0.src", project_self="message.0.dst"
    )
    network = import_oracle("dgllife.model.gnn.wln").WLN(p.width, 3, p.width, n_layers=2, project_in_feats=False)
    return call(network, weights, dgl_graph(s)[1], encoded(p, s).relu(), s.feat)
