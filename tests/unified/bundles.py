"""Random blocks of many relations, as a dict of relations and as a `Bundle`."""

from dataclasses import replace

import numpy as np
import torch

from unified import Adjacency, Graph, Schema
from unified.graph.adjacency import offsets_of
from unified.graph.bundle import Bundle, RelationTable


def list_relations(ntypes, count):
    """Returns `count` relations among random types, each followed by its reverse."""
    ends = np.random.default_rng(0).integers(len(ntypes), size=(count, 2))
    forth = [(ntypes[src], f"r{number}", ntypes[dst]) for number, (src, dst) in enumerate(ends)]
    return tuple(key for src, name, dst in forth for key in ((src, name, dst), (dst, "rev_" + name, src)))


def draw_block(schema: Schema, num_src, num_dst, edges, weighted=False, undrawn=0.5, dtype=torch.float64):
    """Each relation has about this many `edges`, but every fifth has none. Some nodes' edges were all left undrawn."""
    relations = {}
    for number, key in enumerate(schema.relations):
        if key[2] not in num_dst:
            continue
        sizes = num_src[key[0]], num_dst[key[2]]
        count = edges * (number % 5 != 4) * (min(sizes) > 0)
        weight = 0.5 + torch.rand(count, dtype=dtype) if weighted and (number % 3 or schema.edge_width == 1) else None
        feat = torch.randn(count, schema.edge_width, dtype=dtype) if schema.edge_width > 1 else None
        drawn = Adjacency.of(
            *(torch.randint(max(size, 1), (count,)) for size in sizes), *sizes, weight=weight, feat=feat
        )
        taken = drawn.offsets.diff()
        totals = (taken + 2 * (torch.rand(sizes[1]) < undrawn) * (count > 0)).to(dtype)
        relations[key] = replace(
            drawn,
            in_degree=drawn.in_degree + totals - taken,
            looped=torch.zeros(sizes[1], dtype=torch.bool),
            inverse_probability=totals / taken.clamp(min=1),
            totals=totals,
        )
    return Graph(dict(num_src), dict(num_dst), relations)


def as_bundle(block: Graph, schema: Schema) -> Graph:
    first_src, first_dst = (
        dict(zip(counts, np.cumsum([0, *counts.values()]).tolist(), strict=False))
        for counts in (block.num_src, block.num_dst)
    )
    relations = block.relations
    listed = {key: edges.counts.nonzero()[:, 0] for key, edges in relations.items()}

    def by_list(read):
        return torch.cat([read(edges)[listed[key]] for key, edges in relations.items()])

    data = {}
    if any("weight" in edges.data for edges in relations.values()):
        data["weight"] = torch.cat([e.data.get("weight", torch.ones(len(e.sources))) for e in relations.values()])
    if any("feat" in edges.data for edges in relations.values()):
        data["feat"] = torch.cat([edges.data["feat"] for edges in relations.values()])
    offsets = offsets_of(by_list(lambda edges: edges.offsets.diff()))
    edges = Adjacency(
        offsets,
        torch.cat([edges.sources + first_src[key[0]] for key, edges in relations.items()]),
        sum(block.num_src.values()),
        by_list(lambda edges: edges.in_degree),
        by_list(lambda edges: edges.looped),
        by_list(lambda edges: edges.inverse_probability),
        data,
        totals=by_list(lambda edges: edges.counts),
    )
    has_weights = [key in relations and "weight" in relations[key].data for key in schema.relations]
    targets = torch.cat([rows + first_dst[key[2]] for key, rows in listed.items()])
    first_lists = np.cumsum([0, *(len(listed.get(key, ())) for key in schema.relations)])
    table = RelationTable(schema.relations, has_weights)
    bundle = Bundle(table, block.num_src, block.num_dst, edges, targets, first_lists, offsets.numpy()[first_lists])
    return replace(block, relations=bundle)
