"""Other libraries' graphs, and users' own fillings."""

import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData

import unified
from tests.jobs import ROOT
from tests.unified.samples import batched, model_for, randomized, sample
from unified import LayerError, LayerSpec, UnifiedLayer
from unified.catalogue import page
from unified.slots.registry import FILLINGS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def as_dgl(given):
    dgl = pytest.importorskip("dgl")
    if given.is_b is not None:
        return dgl.heterograph({key: tuple(ends) for key, ends in given.typed_edges.items()}, {"a": 7, "b": 7})
    graph = dgl.graph((given.src, given.dst), num_nodes=len(given))
    graph.edata["feat"], graph.ndata["pos"] = given.feat, given.pos
    return graph


@pytest.mark.parametrize("name", ["gcn", "gine", "sgformer", "schnet", "cin"])
@pytest.mark.parametrize("library", ["pyg", "dgl"])
def test_batches_of_other_libraries(name, library):
    parts = sample(name), sample(name, 5, 8)
    given = batched(*parts)
    if library == "pyg":
        graph = Batch.from_data_list([Data(s.x, s.index, s.feat, pos=s.pos) for s in parts])
    else:
        graph = pytest.importorskip("dgl").batch([as_dgl(s) for s in parts])
    model = randomized(model_for(name, given, pooling="mean"))
    torch.testing.assert_close(model(graph, given.x), given.run(model))


def test_edge_indices_plain_and_typed():
    given, typed = sample("gcn"), sample("hgt")
    model = randomized(model_for("gcn", given))
    torch.testing.assert_close(model(given.index, given.x), given.run(model))
    model, x = randomized(model_for("hgt", typed)), typed.by_type(typed.x)
    data = HeteroData(
        {ntype: {"x": rows} for ntype, rows in x.items()} | {k: {"edge_index": e} for k, e in typed.typed_edges.items()}
    )
    for graph in (typed.typed_edges, data, as_dgl(typed)):
        torch.testing.assert_close(typed.joined(model(graph, x)), typed.run(model))


@pytest.mark.parametrize("name", ["gcn", "sage", "gat", "sgc", "rgcn"])
def test_dgl_blocks(name):
    given = sample(name)
    dgl, graph, model = pytest.importorskip("dgl"), as_dgl(given), randomized(model_for(name, given))
    sampler, x = dgl.dataloading.NeighborSampler([-1, -1]), given.by_type(given.x)
    seeds = {"a": torch.tensor([3, 1])} if name == "rgcn" else torch.tensor([3, 1])

    def on_blocks():
        inputs, _, blocks = sampler.sample_blocks(graph, seeds)
        return model(blocks, {k: x[k][inputs[k]] for k in x})["a"] if name == "rgcn" else model(blocks, x[inputs])

    if name in ("gcn", "sgc"):
        with pytest.raises(LayerError, match="mark_degrees"):
            on_blocks()
        unified.mark_degrees(graph)
    torch.testing.assert_close(on_blocks(), given.run(model)[[3, 1]])


def test_sums_over_marked_dgl_blocks_are_unbiased():
    dgl = pytest.importorskip("dgl")
    unified.mark_degrees(star := dgl.graph((torch.arange(1, 11), torch.zeros(10, dtype=torch.long))))
    blocks = dgl.dataloading.NeighborSampler([2]).sample_blocks(star, torch.tensor([0]))[2]
    layer = UnifiedLayer(LayerSpec.of(propagation="adjacency", message="identity", update="sum"), 1, 1)
    assert layer(blocks[0], torch.ones(3, 1)).tolist() == [[10]]


def test_a_filling_of_ones_own(monkeypatch):
    monkeypatch.setitem(FILLINGS, "propagation", dict(FILLINGS["propagation"]))

    @unified.filling("propagation", "damped")
    class Damped(unified.Local):
        def __init__(self, shape, *, power: float = 1.0):
            super().__init__(shape)
            self.power = power

        def weigh(self, incoming, values):
            return unified.Weights(dst=(1 + incoming.edges.counts) ** -self.power)

    given = sample("gcn")
    spec = LayerSpec.of(propagation={"name": "damped", "power": "2", "share": 3}, message="identity", update="sum")
    expected = 3 * given.matrix() @ given.x / (1 + given.matrix().sum(1, keepdim=True)) ** 2
    torch.testing.assert_close(given.run(UnifiedLayer(spec, 8, 8)), expected)
    with pytest.raises(LayerError, match="already registered 'mean'"):
        unified.filling("propagation", "mean")(Damped)
    with pytest.raises(LayerError, match=r"subclass of unified\.Message"):
        unified.filling("message", "damped")(Damped)


@pytest.mark.parametrize(
    ("graph", "x", "message"),
    [
        (torch.tensor([[0, 1], [1, 2], [2, 0]]), torch.ones(3, 4), r"the shape \(2, edges\)"),
        (torch.tensor([[0], [3]]), torch.ones(3, 4), "a node outside 0 to 2"),
        (torch.tensor([[0], [1]]), torch.ones(3, 5), r"the shape \(3, 5\), not \(3, 4\)"),
        (
            Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2, batch=torch.tensor([0, 1])),
            torch.ones(2, 4),
            "joins two graphs",
        ),
        ("karate", torch.ones(3, 4), "a str is not a graph"),
    ],
)
def test_a_wrong_call_is_explained(graph, x, message):
    with pytest.raises(LayerError, match=message):
        UnifiedLayer("sage", 4, 4)(graph, x)


def test_the_catalogue_page_is_current():
    assert (ROOT / "docs" / "catalogue.md").read_text() == page(), "run `make docs`"
